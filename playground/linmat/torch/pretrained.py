"""transformers' quantiser interface: `save_pretrained`, `from_pretrained` and `quantization_config=`.

A checkpoint holds each layer's state, and under the float weight's name a *marker* of one element. For loading, the
model's weights shrink to match, so transformers places, casts and ties the markers as it would the weights, and the
layers then take their place. Without this module the shapes disagree and loading fails, where transformers would
otherwise fill the missing weights with random numbers.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..core.errors import ArgumentError, FormatError, LinmatError
from ..io.safetensors import load_safetensors, tensor_shapes
from ..layers import quantized as layers
from . import kinds, standins
from .embedding import QuantizedEmbedding
from .quantized import MARKER_SHAPE, QuantizedLinear
from .swap import quantize

_METHOD = "linmat"


@register_quantization_config(_METHOD)
class LinmatConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """The options of `quantize`, for `from_pretrained(..., quantization_config=LinmatConfig(bits=8))`."""

    def __init__(self, *, quant_method: str = _METHOD, tied: dict[str, str] | None = None, **options: Any) -> None:
        """`tied` is filled in by saving: for each packed embedding, the layer that holds its table."""
        if unknown := options.keys() - (quantize.__kwdefaults__ or {}).keys() | options.keys() & {"calibration"}:
            raise ArgumentError(
                f"LinmatConfig takes the options of linmat.torch.quantize except calibration, not {sorted(unknown)}."
            )
        self.quant_method, self.tied = quant_method, tied or {}
        for name, value in options.items():
            setattr(self, name, value)


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False
    is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[dict[str, Any], dict[str, str]]:
        state, named = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
        owners = {module: name for name, module in named.items()}
        tied = {}
        for name, module in named.items():
            parent = named[name.rpartition(".")[0]]
            if isinstance(module, standins.Experts):
                state[name] = torch.zeros(MARKER_SHAPE)
            elif isinstance(parent, standins.Experts | QuantizedEmbedding):
                continue
            elif isinstance(module, QuantizedLinear | QuantizedEmbedding):
                state[f"{name}.weight"] = torch.zeros(MARKER_SHAPE)
            if isinstance(module, QuantizedEmbedding) and module.tied:
                tied[name] = owners.get(module.table, f"{name}.table")
                if module.table not in owners:
                    state |= module.table.state_dict(prefix=f"{name}.table.")
        self.quantization_config.tied = tied
        model.config.quantization_config = self.quantization_config
        return state, {}

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        if not self.pre_quantized:
            return
        if not checkpoint_files:
            raise ArgumentError("a model that linmat quantised loads from its safetensors files, not a state_dict=.")
        self._files = {key: file for file in checkpoint_files for key in tensor_shapes(file)}
        self._keys: dict[str, list[str]] = {
            key.removesuffix(".codes"): [] for key in self._files if key.endswith(".codes")
        }
        for key in self._files:
            stem, _dot, leaf = key.rpartition(".")
            if stem in self._keys and leaf != "weight":
                self._keys[stem].append(leaf)
        self._found: list[tuple[str, str, str, torch.Size]] = []
        prefix, tied = f"{model.base_model_prefix}.", self.quantization_config.tied
        shapes = {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}
        for name, shape in shapes.items():
            path, _dot, leaf = name.rpartition(".")
            stem = path if leaf == "weight" else name
            # A model may have a head that the checkpoint lacks, or the other way round.
            for saved in (stem, prefix + stem, stem.removeprefix(prefix)):
                sources = (tied.get(saved, saved), f"{saved}.table") if leaf == "weight" else (f"{saved}.0",)
                if source := next((each for each in sources if each in self._keys), None):
                    self._found.append((path, leaf, source, shape))
                    module = model.get_submodule(path)
                    setattr(module, leaf, nn.Parameter(getattr(module, leaf).new_empty(MARKER_SHAPE)))
                    if leaf == "weight":
                        # A model's own initialisation, such as RWKV's, may take the marker for a matrix.
                        module._is_hf_initialized = True
                    break
        leaves = "|".join(sorted({leaf for held in self._keys.values() for leaf in held} - {"bias"}))
        known = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*known, rf"\.({leaves or 'codes'})$"}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if not self.pre_quantized:
            options = {
                key: value
                for key, value in vars(self.quantization_config).items()
                if key not in ("quant_method", "tied")
            }
            return quantize(model, **options)
        self._tensors: dict[str, Any] = {}
        for file in set(self._files.values()):
            names = (f"{stem}.{key}" for stem, keys in self._keys.items() for key in keys)
            here = [name for name in names if self._files[name] == file]
            self._tensors |= load_safetensors(file, device="cpu", names=here)
        made: dict[str, QuantizedLinear] = {}
        heads = {
            source
            for path, _leaf, source, _shape in self._found
            if not isinstance(model.get_submodule(path), nn.Embedding)
        }
        for path, leaf, source, shape in self._found:
            old = model.get_submodule(path)
            if leaf != "weight":
                if not isinstance(getattr(old, leaf), standins.Experts):
                    needed = shape[:0:-1] if old.is_transposed else shape[1:]
                    stems = [f"{source.removesuffix('.0')}.{index}" for index in range(shape[0])]
                    standins.put_experts(old, leaf, [self._layer(stem, needed, old, leaf) for stem in stems])
            elif not isinstance(old, QuantizedLinear | QuantizedEmbedding):
                is_tied = source in made or source in heads
                if source not in made:
                    made[source] = self._layer(source, shape[::-1] if kinds.is_conv1d(old) else shape, old, leaf)
                new: nn.Module = made[source]
                if isinstance(old, nn.Embedding):
                    new = QuantizedEmbedding(made[source], tied=is_tied, padding_idx=old.padding_idx)
                standins.put(model, path, standins.inherit(new, old))
        del self._tensors, self._files, self._keys, self._found
        adopt(model, {})
        return model

    def _layer(self, stem: str, shape: Iterable[int], old: nn.Module, leaf: str) -> QuantizedLinear:
        try:
            state = {key: self._tensors.pop(f"{stem}.{key}") for key in self._keys.get(stem, ())}
            layer = layers.QuantizedLinear.from_state_dict(state, device="cpu")
        except LinmatError as error:
            raise type(error)(f"layer {stem!r}: {error}") from None
        if (layer.out_features, layer.in_features) != tuple(shape):
            raise FormatError(f"layer {stem!r} is {layer!r}, but the configuration needs a weight of {tuple(shape)}.")
        marker, hook = getattr(old, leaf), kinds.placement_hook(old)
        place = marker.device if hook is None else hook.execution_device
        module = QuantizedLinear(layer, device=place, dtype=marker.dtype)
        module.train(old.training)
        return module


def adopt(model: nn.Module, options: dict[str, Any]) -> None:
    """Makes each transformers model in `model` that holds quantised layers save them as such."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for module in model.modules():
        if isinstance(module, kind) and any(isinstance(inner, QuantizedLinear) for inner in module.modules()):
            _adopt(module, options)


def adopt_when_saved(kind: Any) -> None:
    """`quantize` cannot find the model around the part that it is given, so `save_pretrained` has to look."""
    save = kind.save_pretrained

    @wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        adopt(self, {})
        return save(self, *args, **kwargs)

    kind.save_pretrained = save_pretrained


def _adopt(model: Any, options: dict[str, Any]) -> None:
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        model.hf_quantizer = Quantizer(LinmatConfig(**options))
    # Checkpoints' older layouts split and merge float weights, which codes cannot follow.
    model._weight_conversions = []
    # `tie_weights` looks for parameters, and a packed table is shared without them.
    floats, ties = dict(model.named_parameters(remove_duplicate=False)), getattr(model, "all_tied_weights_keys", {})
    kept = {target: source for target, source in ties.items() if target in floats and source in floats}
    if kept != ties:
        model._tied_weights_keys, model.all_tied_weights_keys = kept, dict(kept)
    try:
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:
        return
    if any(isinstance(end, QuantizedLinear | QuantizedEmbedding) for end in ends):
        model.resize_token_embeddings = partial(_resize, ends[0])


def _resize(
    embedding: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
) -> Any:
    """transformers would resize the embedding and then fail at the head, which leaves the model broken."""
    if new_num_tokens in (None, embedding.num_embeddings) and not embedding.num_embeddings % (pad_to_multiple_of or 1):
        return embedding
    raise ArgumentError(
        "resize_token_embeddings cannot change a quantised head or embedding. Resize before linmat.torch.quantize, "
        "or leave them as floats with skip=['lm_head'] and embedding_bits=None."
    )
