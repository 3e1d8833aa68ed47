"""`Config`: a decoder's sizes, from `config.json` or from GGUF's metadata. What would change the result is refused."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import NDArray
from ..core.errors import FormatError

FAMILIES = ("llama", "qwen2", "qwen3")
_MOST_BLOCKS = 1 << 10
_WIDEST_HEAD = 1 << 12


class Config(NamedTuple):
    family: str
    vocabulary: int
    width: int
    mlp_width: int
    blocks: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    """The most tokens that the model reads."""
    eps: float
    frequencies: tuple[float, ...]
    """Of the rotary embedding, in radians a position."""
    interleaved: bool
    """Whether rotary pairs are neighbours, as llama.cpp stores a Llama's."""
    tied: bool
    """Whether the embedding is also the output head."""
    biased: tuple[str, ...]
    """The layers of a block that have a bias."""

    def layer_shapes(self) -> dict[str, list[tuple[int, int]]]:
        """The layers of a block, each with the [out, in] shapes of the matrices that are stacked in it."""
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        return {
            "qkv": [(queries, self.width), (keys, self.width), (keys, self.width)],
            "output": [(self.width, queries)],
            "gate_up": [(self.mlp_width, self.width)] * 2,
            "down": [(self.width, self.mlp_width)],
        }

    def norm_widths(self) -> dict[str, int]:
        of_heads = {"query_norm": self.head_width, "key_norm": self.head_width} if self.family == "qwen3" else {}
        return {"attention_norm": self.width, "mlp_norm": self.width, **of_heads}

    @property
    def block_weights(self) -> int:
        """In the matrices of all blocks."""
        return self.blocks * sum(math.prod(shape) for shapes in self.layer_shapes().values() for shape in shapes)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self._asdict().items() if name != "frequencies")
        return f"Config({', '.join(shown)})"


class _Values:
    """A file's settings, checked as they are taken."""

    def __init__(self, values: Any, file: str, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise FormatError(f"{file} is {values!r:.60}, but must be a JSON object.")
        self._values, self._file, self._prefix = values, file, prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(self._prefix + key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, most: int = 1 << 30) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= most:
            raise self._refusal(key, f"needs an integer from 1 to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self._refusal(key, "needs a positive number")
        return float(value)

    def choice(self, key: str, *choices: Any) -> Any:
        """The first is the default."""
        value = self.get(key, choices[0])
        if value not in choices:
            raise self._refusal(key, f"implements only {', '.join(map(repr, choices))}")
        return value

    def _refusal(self, key: str, reason: str) -> FormatError:
        return FormatError(f"{self._file} has {self._prefix}{key} = {self.get(key)!r:.200}, and linmat {reason}.")


def _family(name: Any, file: str, key: str) -> str:
    if name not in FAMILIES:
        raise FormatError(f"{file} has {key} = {name!r}, and linmat implements only {', '.join(FAMILIES)}.")
    return str(name)


def _powers(base: float, head_width: int) -> NDArray:
    return np.asarray(base ** (-np.arange(0, head_width, 2) / head_width))


def _frequencies(values: _Values, head_width: int, context: int) -> NDArray:
    # transformers 5 writes rope_parameters, with the base among them.
    key = "rope_scaling" if values.get("rope_scaling") else "rope_parameters"
    rope = _Values(values.get(key, {}), f"config.json's {key}")
    for each in (values, rope):
        each.choice("partial_rotary_factor", 1)
    for layer_type in ("full_attention", "sliding_attention"):
        rope.choice(layer_type, None)
    plain = _powers(rope.number("rope_theta", values.number("rope_theta", 10000.0)), head_width)
    kind = rope.choice("rope_type" if rope.get("rope_type") else "type", "default", "linear", "llama3")
    if kind == "default":
        return plain
    slowed = plain / rope.number("factor")
    if kind == "linear":
        return slowed
    # Llama 3 slows the pairs that made few turns over its first context, keeps the fast ones, and blends between.
    turns = rope.size("original_max_position_embeddings", context) * plain / (2 * np.pi)
    kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
    return np.asarray(kept * plain + (1 - kept) * slowed)


def from_json(settings: Any) -> Config:
    values = _Values(settings, "config.json")
    family = _family(values.get("model_type"), "config.json", "model_type")
    values.choice("architectures", [f"{family.capitalize()}ForCausalLM"], ["LLaMAForCausalLM"], [])
    values.choice("hidden_act", "silu", "swish")
    values.choice("quantization_config", None)
    values.choice("rope_interleaved", False)
    values.choice("is_causal", True)
    blocks = values.size("num_hidden_layers", most=_MOST_BLOCKS)
    context = values.size("max_position_embeddings", 2048 if family == "llama" else 32768)
    values.choice("use_sliding_window", False)
    values.choice("layer_types", ["full_attention"] * blocks)
    if family == "llama":
        values.choice("sliding_window", None)
    width, heads = values.size("hidden_size"), values.size("num_attention_heads")
    if width % heads and family != "qwen3" and values.get("head_dim") is None:
        raise FormatError(
            f"config.json has num_attention_heads = {heads}, which does not divide hidden_size = {width}."
        )
    head_width = values.size("head_dim", 128 if family == "qwen3" else width // heads, _WIDEST_HEAD)
    biased = ["qkv"] if family == "qwen2" else ["qkv", "output"] * values.choice("attention_bias", False, True)
    biased += ["gate_up", "down"] * (family == "llama" and values.choice("mlp_bias", False, True))
    config = Config(
        family=family,
        vocabulary=values.size("vocab_size"),
        width=width,
        mlp_width=values.size("intermediate_size"),
        blocks=blocks,
        heads=heads,
        kv_heads=values.size("num_key_value_heads", heads),
        head_width=head_width,
        context=context,
        eps=values.number("rms_norm_eps", 1e-6),
        frequencies=tuple(_frequencies(values, head_width, context).tolist()),
        interleaved=False,
        tied=values.choice("tie_word_embeddings", False, True),
        biased=tuple(biased),
    )
    return _consistent(config)


def from_gguf(metadata: Mapping[str, Any], vocabulary: int, tied: bool, biased: tuple[str, ...]) -> Config:
    """The last three are told by the file's tensors."""
    file = "the GGUF file"
    if metadata.get("split.count", 1) not in (0, 1):
        raise FormatError(
            f"{file} has split.count = {metadata['split.count']!r:.20}, so it is only a part of the model. "
            "Join the parts with llama-gguf-split --merge."
        )
    family = _family(metadata.get("general.architecture"), file, "general.architecture")
    values = _Values(metadata, file, f"{family}.")
    width, heads = values.size("embedding_length"), values.size("attention.head_count")
    head_width = values.size("attention.key_length", width // heads, _WIDEST_HEAD)
    for key in ("attention.value_length", "rope.dimension_count"):
        values.choice(key, head_width)
    for key in ("expert_count", "attention.sliding_window", "attention.scale", "attention.max_alibi_bias"):
        values.choice(key, 0)
    values.choice("attention.causal", True)
    values.choice("rope.scaling.attn_factor", 1)
    frequencies = _powers(values.number("rope.freq_base", 10000.0), head_width)
    if values.choice("rope.scaling.type", "linear", "none") == "linear":
        frequencies /= values.number("rope.scaling.factor", values.number("rope.scale_linear", 1))
    config = Config(
        family=family,
        vocabulary=vocabulary,
        width=width,
        mlp_width=values.size("feed_forward_length"),
        blocks=values.size("block_count", most=_MOST_BLOCKS),
        heads=heads,
        kv_heads=values.size("attention.head_count_kv", heads),
        head_width=head_width,
        context=values.size("context_length"),
        eps=values.number("attention.layer_norm_rms_epsilon"),
        frequencies=tuple(frequencies.tolist()),
        interleaved=family == "llama",
        tied=tied,
        biased=biased,
    )
    return _consistent(config)


def from_saved(fields: Any) -> Config:
    values = _Values(fields, "the saved model")
    _family(values.get("family"), "the saved model", "family")
    for key in ("vocabulary", "width", "mlp_width", "heads", "kv_heads", "head_width", "context"):
        values.size(key)
    values.size("blocks", most=_MOST_BLOCKS)
    frozen: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
    return _consistent(Config(**frozen))


def _consistent(config: Config) -> Config:
    if config.heads % config.kv_heads:
        raise FormatError(
            f"the model has {config.heads} attention heads, which cannot share its {config.kv_heads} key-value heads."
        )
    if config.head_width % 2:
        raise FormatError(f"the model's heads are {config.head_width} wide, and a rotary embedding needs pairs.")
    return config
