"""A model's tensors in Hugging Face's folder or in a GGUF file, all checked before any is read."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..core.dtypes import DType, NDArray, float32, float64
from ..core.errors import FormatError
from ..engine.array import Array
from ..engine.device import Device
from ..io import gguf
from ..io.gguf_blocks import TYPES
from ..io.safetensors import load_safetensors, tensor_shapes
from ..io.shards import INDEX, WEIGHTS, shard, shard_names
from ..layers.linear import Linear
from ..ops.creation import asarray
from ..ops.joining import concat
from . import config as configs
from . import text
from .config import Config
from .parts import Matrix
from .text import Text

_CHECKED_AT_ONCE = 1 << 20
_TABLE = "model.embed_tokens.weight"


class Checkpoint(ABC):
    """The decoder asks for a part by its own name, and for a block's part with the block's number too."""

    NAMES: ClassVar[Mapping[str, str]]
    """The tensors that make each part, less ".weight" and ".bias", with {} for the block."""

    path: Path
    config: Config
    text: Text
    is_packed = False

    @abstractmethod
    def _read(self, name: str) -> Array:
        """A tensor as floats on the CPU."""

    def _floats(self, name: str) -> Array:
        tensor = self._read(name)
        # One NaN would reach every score, and the answer would be nonsense with no sign of why.
        if not _is_finite(tensor):
            raise FormatError(f"tensor {name!r} in {self.path} is damaged: it holds NaN or an infinity.")
        return tensor

    def _stems(self, part: str, block: int | None) -> list[str]:
        return self.NAMES[part].format(block).split()

    def vector(self, part: str, block: int | None = None) -> NDArray:
        return self._floats(f"{self._stems(part, block)[0]}.weight").numpy()

    def weight(self, part: str, block: int | None = None) -> Array:
        """The part's float matrices as one, on the CPU."""
        return self._stacked(self._stems(part, block))

    def _stacked(self, stems: Sequence[str]) -> Array:
        matrices = [self._floats(f"{stem}.weight") for stem in stems]
        stacked: Array = matrices[0] if len(matrices) == 1 else concat(matrices)
        return stacked

    def bias(self, part: str, block: int | None = None) -> NDArray | None:
        return self._bias(part, self._stems(part, block))

    def _bias(self, part: str, stems: Sequence[str]) -> NDArray | None:
        if part not in self.config.biased:
            return None
        return np.concatenate([self._floats(f"{stem}.bias").numpy() for stem in stems])

    def layers(self, part: str, block: int | None, device: Device) -> list[Matrix]:
        """The part as the file holds it, in as few layers as that allows."""
        return [float_layer(self.weight(part, block), self.bias(part, block), device)]

    def _check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        config, table = self.config, (self.config.vocabulary, self.config.width)
        needed: dict[str, tuple[int, ...]] = {}

        def need(part: str, block: int | None, weights: Sequence[tuple[int, ...]]) -> None:
            for stem, shape in zip(self._stems(part, block), weights, strict=True):
                needed[f"{stem}.weight"] = shape
                if part in config.biased:
                    needed[f"{stem}.bias"] = shape[:1]

        need("embedding", None, [table])
        need("norm", None, [(config.width,)])
        if not config.tied:
            need("head", None, [table])
        for block in range(config.blocks):
            for part, width in config.norm_widths().items():
                need(part, block, [(width,)])
            for part, matrices in config.layer_shapes().items():
                need(part, block, matrices)
        for name, shape in needed.items():
            if name not in shapes:
                raise FormatError(f"{self.path} lacks the tensor {name!r}, of shape {shape}.")
            if shapes[name] != shape:
                raise FormatError(
                    f"tensor {name!r} in {self.path} has shape {shapes[name]}, but the configuration needs {shape}."
                )
        if unused := [name for name in shapes if name not in needed]:
            raise FormatError(
                f"{self.path} has the tensor {unused[0]!r}, which a {config.family} model of its configuration does "
                "not use. Its results would be wrong without it."
            )


def _is_finite(tensor: Array) -> bool:
    """Some rows at a time, so that a half type is never widened whole."""
    rows = max(_CHECKED_AT_ONCE * len(tensor) // tensor.size, 1)
    return all(np.isfinite(tensor[start : start + rows].numpy()).all() for start in range(0, len(tensor), rows))


def float_layer(weight: Array, bias: NDArray | None, device: Device) -> Linear:
    """In the dtype of the file, unless that is float64 or would round the bias."""
    dtype = float32 if weight.dtype is float64 else weight.dtype
    if bias is not None and not np.array_equal(asarray(bias, dtype, "cpu").numpy(), bias):
        dtype = float32
    return Linear.from_weights(weight, bias, dtype=dtype, device=device)


class Folder(Checkpoint):
    NAMES: ClassVar = {
        "embedding": "model.embed_tokens",
        "norm": "model.norm",
        "head": "lm_head",
        "attention_norm": "model.layers.{0}.input_layernorm",
        "qkv": "model.layers.{0}.self_attn.q_proj model.layers.{0}.self_attn.k_proj model.layers.{0}.self_attn.v_proj",
        "query_norm": "model.layers.{0}.self_attn.q_norm",
        "key_norm": "model.layers.{0}.self_attn.k_norm",
        "output": "model.layers.{0}.self_attn.o_proj",
        "mlp_norm": "model.layers.{0}.post_attention_layernorm",
        "gate_up": "model.layers.{0}.mlp.gate_proj model.layers.{0}.mlp.up_proj",
        "down": "model.layers.{0}.mlp.down_proj",
    }

    def __init__(self, path: Path, described: Text | None = None) -> None:
        self.path = path
        self.config = configs.from_json(text.read_json(path / "config.json"))
        if not (path / WEIGHTS).exists() and not (path / INDEX).exists():
            raise FormatError(f"{path} has neither {WEIGHTS} nor {INDEX}. linmat never loads pickled .bin weights.")
        self._files: dict[str, Path] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        for name in [WEIGHTS] if (path / WEIGHTS).exists() else shard_names(path / INDEX):
            held = tensor_shapes(shard(path / INDEX, name))
            if twice := held.keys() & shapes.keys():
                raise FormatError(f"tensor {min(twice)!r} is in both {self._files[min(twice)].name} and {name}.")
            # Older checkpoints store the rotary frequencies, which the configuration gives too.
            shapes |= {key: shape for key, shape in held.items() if not key.endswith(".rotary_emb.inv_freq")}
            self._files |= dict.fromkeys(held, path / name)
        # Of two tied tensors, safetensors' own save_model keeps the first by name, which is the head.
        self._has_only_head = self.config.tied and "lm_head.weight" in shapes and _TABLE not in shapes
        if self.config.tied and "lm_head.weight" in shapes and _TABLE in shapes:
            if self._head_is_embedding():
                del shapes["lm_head.weight"]
            else:
                self.config = self.config._replace(tied=False)
        self._check(shapes)
        self.text = described or text.from_folder(path)

    def _stems(self, part: str, block: int | None) -> list[str]:
        return super()._stems("head" if part == "embedding" and self._has_only_head else part, block)

    def _head_is_embedding(self) -> bool:
        return np.array_equal(self.weight("head")._host_bits(), self.weight("embedding")._host_bits())

    def _read(self, name: str) -> Array:
        tensor = load_safetensors(self._files[name], device="cpu", names=[name])[name]
        if not isinstance(tensor, Array):
            raise FormatError(f"tensor {name!r} in {self._files[name]} is {tensor.dtype}, but must be floats.")
        return tensor


class GGUF(Checkpoint):
    NAMES: ClassVar = {
        "embedding": "token_embd",
        "norm": "output_norm",
        "head": "output",
        "attention_norm": "blk.{0}.attn_norm",
        "qkv": "blk.{0}.attn_q blk.{0}.attn_k blk.{0}.attn_v",
        "query_norm": "blk.{0}.attn_q_norm",
        "key_norm": "blk.{0}.attn_k_norm",
        "output": "blk.{0}.attn_output",
        "mlp_norm": "blk.{0}.ffn_norm",
        "gate_up": "blk.{0}.ffn_gate blk.{0}.ffn_up",
        "down": "blk.{0}.ffn_down",
    }

    def __init__(self, path: Path) -> None:
        self.path = path
        metadata, self._entries = gguf.header_of(path)
        shapes = {name: entry.shape for name, entry in self._entries.items()}
        vocabulary = (shapes.get("token_embd.weight") or (1,))[0]
        layers = ("qkv", "output", "gate_up", "down")
        biased = tuple(part for part in layers if f"{self._stems(part, 0)[0]}.bias" in shapes)
        self.config = configs.from_gguf(metadata, vocabulary, "output.weight" not in shapes, biased)
        gguf.require_known(path, self._entries, list(shapes))
        if shapes.get("rope_freqs.weight") == (self.config.head_width // 2,):
            # This is how llama.cpp holds Llama 3's scaling.
            del shapes["rope_freqs.weight"]
            scaled = np.array(self.config.frequencies) / self._floats("rope_freqs.weight").numpy()
            self.config = self.config._replace(frequencies=tuple(scaled.tolist()))
        self._check(shapes)
        self.is_packed = any(map(self._is_packed, shapes))
        self.text = text.from_gguf(metadata)

    def _is_packed(self, name: str) -> bool:
        return not isinstance(TYPES[self._entries[name].type].held_as, DType)

    def _read(self, name: str) -> Array:
        return gguf.load_floats(self.path, name, self._entries[name])

    def layers(self, part: str, block: int | None, device: Device) -> list[Matrix]:
        layers: list[Matrix] = []
        for _, run in itertools.groupby(self._stems(part, block), lambda stem: self._entries[f"{stem}.weight"].type):
            stems = list(run)
            entries = {f"{stem}.weight": self._entries[f"{stem}.weight"] for stem in stems}
            if self._is_packed(f"{stems[0]}.weight"):
                layers.append(gguf.load_stacked(self.path, entries, self._bias(part, stems), device))
            else:
                layers.append(float_layer(self._stacked(stems), self._bias(part, stems), device))
        return layers
