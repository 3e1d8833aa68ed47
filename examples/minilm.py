"""Sentence embeddings from sentence-transformers/all-MiniLM-L6-v2, with only NumPy and linmat.

    python examples/minilm.py FOLDER "A first sentence." "A second one."

FOLDER holds the model's published model.safetensors, config.json and vocab.txt.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import linmat as lm

FILES = ("model.safetensors", "config.json", "vocab.txt")
MAX_TOKENS = 256
"""Where sentence-transformers cuts this model's input, [CLS] and [SEP] included."""

PathLike = str | os.PathLike[str]

_SETTINGS = (
    *("hidden_size", "intermediate_size", "vocab_size", "type_vocab_size"),
    *("num_attention_heads", "num_hidden_layers", "max_position_embeddings", "layer_norm_eps"),
)
_MOST_BRACKETS = 200
_MAX_WORD = 100
_SPECIAL = re.compile(r"(\[(?:PAD|UNK|CLS|SEP|MASK)\])")
_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf"
    "\U0002f800-\U0002fa1f]"
)


class Tokenizer:
    """BERT's uncased WordPiece."""

    def __init__(self, vocabulary: Path) -> None:
        self.pieces = vocabulary.read_text(encoding="utf-8", errors="replace").removesuffix("\n").split("\n")
        self.ids = {piece: index for index, piece in enumerate(self.pieces)}
        if not {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"} <= self.ids.keys():
            raise lm.FormatError(
                f"{vocabulary} is not a BERT vocabulary, which has [CLS] and the like on lines of their own."
            )

    def __call__(self, text: str) -> list[int]:
        pieces = []
        for part in _SPECIAL.split(text):
            if _SPECIAL.fullmatch(part):
                pieces.append(part)
            else:
                words = "".join(map(_normalized, unicodedata.normalize("NFD", part))).split()
                pieces += [piece for word in words for piece in self._pieces(word)]
        return [self.ids[piece] for piece in ("[CLS]", *pieces[: MAX_TOKENS - 2], "[SEP]")]

    def _pieces(self, word: str) -> list[str]:
        """The longest known piece, again and again. A word that cannot be finished is unknown as a whole."""
        if len(word) > _MAX_WORD:
            return ["[UNK]"]
        pieces: list[str] = []
        while word:
            mark = "##" if pieces else ""
            length = next((n for n in range(len(word), 0, -1) if mark + word[:n] in self.ids), 0)
            if not length:
                return ["[UNK]"]
            pieces.append(mark + word[:length])
            word = word[length:]
        return pieces


def _normalized(char: str) -> str:
    """Drops accents and control characters, and makes each punctuation mark and ideograph a word by itself."""
    category = unicodedata.category(char)
    if char in "\t\n\r":
        return " "
    if category in ("Mn", "Cc", "Cf", "Co", "Cs") or char == "\ufffd":
        return ""
    if category.startswith("P") or char in string.punctuation or _IDEOGRAPH.match(char):
        return f" {char} "
    return char.lower()


def _read_config(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8")
        # Deep nesting overflows a browser's stack inside json, which ends the kernel.
        if text.count("[") + text.count("{") > _MOST_BRACKETS:
            raise ValueError("it has far more brackets than a model's settings")
        config = dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise lm.FormatError(f"{path} is not a JSON object: {error}") from None
    kind = config.get("model_type"), config.get("hidden_act"), config.get("position_embedding_type", "absolute")
    if kind != ("bert", "gelu", "absolute"):
        raise lm.FormatError(f"{path} describes {kind}, but this is BERT with GELU and absolute positions.")
    if missing := [key for key in _SETTINGS if not isinstance(config.get(key), int | float)]:
        raise lm.FormatError(f"{path} gives no number for {', '.join(missing)}.")
    return config


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Every tensor that the model needs."""
    width, wide = config["hidden_size"], config["intermediate_size"]
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    square = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
    block: dict[str, tuple[int, ...]] = dict.fromkeys(square, (width, width))
    block |= {"intermediate.dense": (wide, width), "output.dense": (width, wide)}
    block |= {"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)}
    layers = {f"encoder.layer.{i}.{name}": block[name] for i in range(config["num_hidden_layers"]) for name in block}
    layers["embeddings.LayerNorm"] = (width,)
    return {
        **{f"embeddings.{name}_embeddings.weight": (config[key], width) for name, key in tables.items()},
        **{f"{name}.weight": shape for name, shape in layers.items()},
        **{f"{name}.bias": shape[:1] for name, shape in layers.items()},
    }


class MiniLM:
    """The encoder, mean pooling and normalisation, with the weights resident on one device.

    `folder` holds `FILES`, or maps those names to paths. Files that are damaged or do not fit raise `lm.FormatError`.
    """

    def __init__(self, folder: PathLike | Mapping[str, PathLike], device: lm.Device | str | None = None) -> None:
        weights, settings, vocabulary = (
            Path(folder[name]) if isinstance(folder, Mapping) else Path(folder, name) for name in FILES
        )
        config = _read_config(settings)
        self.width: int = config["hidden_size"]
        self.heads: int = config["num_attention_heads"]
        self.depth: int = config["num_hidden_layers"]
        self.eps: float = config["layer_norm_eps"]
        self.tokenizer = Tokenizer(vocabulary)
        self.tensors: dict[str, lm.Array] = lm.load_safetensors(weights, device=device)
        for name, shape in _shapes(config).items():
            if (found := self.tensors.get(name)) is None or found.shape != shape:
                held = f"no {name}" if found is None else f"{name} of shape {found.shape}, not {shape}"
                raise lm.FormatError(f"{weights} is not the model that {settings} describes: it has {held}.")
        if (count := len(self.tokenizer.pieces)) != config["vocab_size"]:
            raise lm.FormatError(f"{vocabulary} has {count} lines, but {settings} needs {config['vocab_size']}.")
        self.device = self.tensors["embeddings.word_embeddings.weight"].device
        self._inputs: dict[str, lm.Array] | None = None

    def embed(self, texts: Sequence[str]) -> lm.Array:
        """Unit vectors, [len(texts), width], still on the device: read them with `numpy` or `numpy_async`."""
        if isinstance(texts, str):
            raise TypeError("embed takes a sequence of texts; put a single one in a list.")
        x, real = self._encode(texts, self.depth)
        # The sum over real tokens points the same way as their mean, and a vector of RMS 1 has length √width.
        pooled = lm.matmul(real, x).reshape(len(texts), self.width)
        unit: lm.Array = lm.rms_norm(pooled, eps=0) / math.sqrt(self.width)
        return unit

    def input_of(self, layer: str, text: str) -> lm.Array:
        """The activations, [tokens, features], that enter a linear layer such as "encoder.layer.0.output.dense"."""
        block = re.fullmatch(r"encoder\.layer\.(\d+)\..*(dense|query|key|value)", layer)
        if not block or f"{layer}.weight" not in self.tensors or int(block[1]) >= self.depth:
            raise lm.ArgumentError(f"{layer!r} is not a linear layer of blocks 0 to {self.depth - 1}.")
        self._inputs = {}
        try:
            self._encode([text], int(block[1]) + 1)
            return self._inputs[layer][0]
        finally:
            self._inputs = None

    def _encode(self, texts: Sequence[str], depth: int) -> tuple[lm.Array, lm.Array]:
        """The output of the first `depth` blocks, and a 1 for each token that is not padding."""
        tokens = [self.tokenizer(text) for text in texts]
        batch, length = len(tokens), max(map(len, tokens), default=1)
        ids = np.zeros((batch, length), np.int32)
        for row, sentence in enumerate(tokens):
            ids[row, : len(sentence)] = sentence
        lengths = lm.asarray([len(sentence) for sentence in tokens], "int32", self.device)
        real = lm.arange(length, device=self.device) < lengths[:, None, None]
        mask = lm.where(real[:, None], 0.0, -math.inf)

        x = lm.take(self.tensors["embeddings.word_embeddings.weight"], ids)
        x = x + self.tensors["embeddings.token_type_embeddings.weight"][0]
        x = self._norm("embeddings", x + self.tensors["embeddings.position_embeddings.weight"][:length])
        for index in range(depth):
            x = self._block(f"encoder.layer.{index}", x, mask)
        return x, real.astype("float32")

    def _block(self, name: str, x: lm.Array, mask: lm.Array) -> lm.Array:
        size = self.width // self.heads

        def by_head(y: lm.Array) -> lm.Array:
            return y.reshape(*x.shape[:2], self.heads, size).transpose(0, 2, 1, 3)

        q, k, v = (by_head(self._linear(f"{name}.attention.self.{part}", x)) for part in ("query", "key", "value"))
        scores = lm.gemm(q, k, mask, alpha=size**-0.5, trans_b=True)
        # Writing through a view joins the heads with no copy.
        context = lm.empty(x.shape, device=self.device)
        lm.matmul(lm.softmax(scores), v, out=by_head(context))
        x = self._norm(f"{name}.attention.output", self._linear(f"{name}.attention.output.dense", context, residual=x))
        hidden = self._linear(f"{name}.intermediate.dense", x, activation="gelu")
        return self._norm(f"{name}.output", self._linear(f"{name}.output.dense", hidden, residual=x))

    def _linear(
        self, name: str, x: lm.Array, activation: str | None = None, residual: lm.Array | None = None
    ) -> lm.Array:
        if self._inputs is not None:
            self._inputs[name] = x
        y: lm.Array = lm.linear(x, *self._parameters(name), activation=activation, residual=residual)
        return y

    def _norm(self, name: str, x: lm.Array) -> lm.Array:
        y: lm.Array = lm.layer_norm(x, *self._parameters(f"{name}.LayerNorm"), self.eps)
        return y

    def _parameters(self, name: str) -> tuple[lm.Array, lm.Array]:
        return self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the cosine similarities of sentences.")
    parser.add_argument("folder", help=f"a folder with {', '.join(FILES)}")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--device", help="cpu, webgpu, cuda or metal; by default the best one")
    arguments = parser.parse_args()
    try:
        model = MiniLM(arguments.folder, arguments.device)
    except (OSError, ValueError, lm.LinmatError) as error:
        parser.error(str(error))
    embeddings = model.embed(arguments.sentences)
    for similarities, sentence in zip((embeddings @ embeddings.T).tolist(), arguments.sentences, strict=True):
        print(*(f"{value:6.3f}" for value in similarities), sentence)


if __name__ == "__main__":
    main()
