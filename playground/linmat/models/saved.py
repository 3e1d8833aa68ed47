"""The file that `Model.save` writes: every layer's `state_dict` under its name, and the rest as JSON."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from ..core.dtypes import NDArray
from ..core.errors import FormatError
from ..engine.device import Device
from ..engine.saving import save_safetensors
from ..io.safetensors import load_safetensors, tensor_shapes
from ..layers import state
from ..layers.embedding import Embedding
from ..layers.linear import Linear
from ..layers.quantized import QuantizedLinear
from . import config as configs
from . import parts
from .decoder import Block, Decoder
from .parts import Matrix, Norm, Projection
from .text import Text

NAME_IN_FOLDER = "linmat-model.safetensors"
VERSION = 1
_KIND = "Model"


def write(path: str | os.PathLike[str], decoder: Decoder, text: Text) -> None:
    tensors: dict[str, Any] = {
        **state.header(_KIND, VERSION),
        "config": state.text(json.dumps(decoder.config._asdict())),
        "text": np.frombuffer(text.saved, np.uint8),
    }
    named = {"embedding": decoder.embedding, "norm": decoder.norm, "head": decoder.head}
    for index, block in enumerate(decoder.blocks):
        named |= {f"blocks.{index}.{name}": part for name, part in block._asdict().items()}
    for name, part in named.items():
        if isinstance(part, Norm):
            tensors[f"{name}/weight"] = part.weight.bits
        elif part is not None:
            for index, layer in enumerate(parts.matrices(part)):
                tensors |= {f"{name}.{index}/{key}": value for key, value in layer.state_dict().items()}
    save_safetensors(Path(path, NAME_IN_FOLDER) if Path(path).is_dir() else path, tensors)


class Saved:
    """An opened file, which has yet to give its weights."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._names: dict[str, list[str]] = {}
        for name in tensor_shapes(path):
            self._names.setdefault(name.rpartition("/")[0], []).append(name)
        if not {"layer", "config", "text"} <= set(self._names.get("", [])):
            raise FormatError(f"{path} is not what Model.save writes. For a Hugging Face model, give its folder.")
        header = self._state("")
        state.check(header, _KIND, VERSION, ("config", "text"), ())
        try:
            self.config = configs.from_saved(json.loads(state.read_text(header, "config")))
            self.text = Text(*json.loads(state.read_text(header, "text")))
        except (json.JSONDecodeError, TypeError) as error:
            raise FormatError(f"{path} is damaged: {error}") from None

    def _state(self, name: str) -> dict[str, Any]:
        if name not in self._names:
            raise FormatError(f"{self._path} is damaged: it lacks {name!r}.")
        tensors = load_safetensors(self._path, device="cpu", names=self._names[name])
        return {key.rpartition("/")[2]: value for key, value in tensors.items()}

    def _require(self, name: str, shape: tuple[int, ...], needed: tuple[int, ...]) -> None:
        if shape != needed:
            raise FormatError(f"{self._path} is damaged: {name!r} has shape {shape}, and the model needs {needed}.")

    def _norm(self, name: str, width: int) -> Norm:
        weight: NDArray = np.asarray(self._state(name).get("weight"))
        self._require(name, weight.shape, (width,))
        return Norm(weight, self.config.eps)

    def _projection(self, name: str, shapes: list[tuple[int, int]], device: Device) -> Projection:
        layers: list[Matrix] = []
        while not layers or f"{name}.{len(layers)}" in self._names:
            held = self._state(f"{name}.{len(layers)}")
            layers.append((QuantizedLinear if "codes" in held else Linear).from_state_dict(held, device=device))
        rows, needed = sum(layer.out_features for layer in layers), sum(shape[0] for shape in shapes)
        self._require(name, (rows, layers[0].in_features), (needed, shapes[0][1]))
        return parts.joined(layers)

    def decoder(self, device: Device, advance: Any) -> Decoder:
        """`advance` is called after each block."""
        config, blocks = self.config, []
        table = (config.vocabulary, config.width)
        embedding = Embedding.from_state_dict(self._state("embedding.0"), device=device)
        self._require("embedding", (embedding.num_embeddings, embedding.embedding_dim), table)
        for index in range(config.blocks):
            held: dict[str, Any] = {}
            for name, width in config.norm_widths().items():
                held[name] = self._norm(f"blocks.{index}.{name}", width)
            for name, shapes in config.layer_shapes().items():
                held[name] = self._projection(f"blocks.{index}.{name}", shapes, device)
            blocks.append(Block(**held))
            advance()
        head = None if config.tied else self._projection("head", [table], device)
        return Decoder(config, embedding, blocks, self._norm("norm", config.width), head)
