"""`Tokenizer`: byte-level BPE, as a `tokenizer.json` describes it."""

from __future__ import annotations

import heapq
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from ..core.errors import ArgumentError, FormatError
from . import patterns

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_REMEMBERED_WORDS = 1 << 16

# A vocabulary spells each byte as a visible character: itself if it is one, or else the next from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_LETTER_OF = {byte: chr(byte) for byte in _VISIBLE}
_LETTER_OF |= {byte: chr(256 + i) for i, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}
_BYTE_OF = {letter: byte for byte, letter in _LETTER_OF.items()}

Splitter = Callable[[str], Iterable[str]]


class Tokenizer:
    """Text to token ids and back. `description` is the content of a `tokenizer.json`."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        try:
            self._read_model(description["model"])
            self._read_added(description.get("added_tokens") or [])
            self._forms = [_normal_form(step) for step in _steps(description.get("normalizer"), "normalizers")]
            self._splitters = _splitters(_steps(description.get("pre_tokenizer"), "pretokenizers"))
            self._before, self._after = _frame(_steps(description.get("post_processor"), "processors"))
            if (decoders := [step["type"] for step in _steps(description.get("decoder"), "decoders")]) != ["ByteLevel"]:
                raise _unsupported("decoder", decoders)
        except FormatError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise FormatError(f"the tokenizer's description is damaged: {type(error).__name__}: {error}") from None
        self._words: dict[str, list[int]] = {}
        self._longest = max(map(len, self._tokens.values()), default=1)

    def _read_model(self, model: Mapping[str, Any]) -> None:
        if model.get("type", "BPE") != "BPE":
            raise _unsupported("model", model["type"])
        for option in ("byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(option):
                raise _unsupported(option, model[option])
        ids = self._ids = model["vocab"]
        self._tokens = {operator.index(id): token for token, id in ids.items()}
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        self._merges = {(ids[left], ids[right]): (rank, ids[left + right]) for rank, (left, right) in enumerate(pairs)}
        self._whole_words = bool(model.get("ignore_merges"))
        if model.get("unk_token") and not _BYTE_OF.keys() <= ids.keys():
            raise _unsupported("unk_token", model["unk_token"])

    def _read_added(self, added: list[Mapping[str, Any]]) -> None:
        for token in added:
            for option in ("single_word", "lstrip", "rstrip"):
                if token.get(option):
                    raise _unsupported(f"{option} token", token["content"])
        self._added = {token["content"]: operator.index(token["id"]) for token in added if token["content"]}
        self._special = {token["id"] for token in added if token.get("special")}
        self._tokens |= {id: token for token, id in self._added.items()}
        late = {token["content"] for token in added if token.get("normalized")}
        self._added_early, self._added_late = _any_of(self._added.keys() - late), _any_of(self._added.keys() & late)

    def __len__(self) -> int:
        """One more than the largest id."""
        return max(self._tokens, default=-1) + 1

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, such as "<|im_end|>", or None."""
        return self._added.get(token, self._ids.get(token))

    def _fewest_tokens(self, text: str) -> int:
        """A bound that takes no time, for text from which nothing is dropped."""
        return len(text) // max(self._longest, 1)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, within the special tokens that the model expects around any text, if it has such."""
        if not isinstance(text, str):
            raise ArgumentError(f"encode takes a str, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"encode: character {error.start} is a lone surrogate, which is not text.") from None
        ids = list(self._around_added(text, self._added_early, self._normalised))
        return [*self._before, *ids, *self._after] if add_special_tokens else ids

    def _around_added(self, text: str, added: re.Pattern[str], rest: Callable[[str], Iterable[int]]) -> Iterator[int]:
        for index, part in enumerate(added.split(text)):
            if index % 2:
                yield self._added[part]
            elif part:
                yield from rest(part)

    def _normalised(self, text: str) -> Iterator[int]:
        for form in self._forms:
            text = unicodedata.normalize(form, text)
        return self._around_added(text, self._added_late, self._plain)

    def _plain(self, text: str) -> Iterator[int]:
        words = [text]
        for split in self._splitters:
            words = [part for word in words for part in split(word) if part]
        for word in words:
            if (ids := self._words.get(word)) is None:
                ids = self._merged(word.encode().decode("latin-1").translate(_LETTER_OF))
                if len(self._words) < _REMEMBERED_WORDS:
                    self._words[word] = ids
            yield from ids

    def _merged(self, letters: str) -> list[int]:
        """Joins the neighbours of the lowest rank, again and again. A heap keeps a long word from taking n² steps."""
        if self._whole_words and letters in self._ids:
            return [self._ids[letters]]
        # A byte that the vocabulary lacks is left out, as in the tokenizers package. -1 marks the end and the gaps.
        ids = [*(self._ids[letter] for letter in letters if letter in self._ids), -1]
        before, after = list(range(-1, len(ids))), list(range(1, len(ids) + 1))
        heap: list[tuple[tuple[int, int], int]] = []

        def offer(left: int) -> None:
            if left >= 0 and (merge := self._merges.get((ids[left], ids[after[left]]))):
                heapq.heappush(heap, (merge, left))

        for left in range(len(ids) - 1):
            offer(left)
        while heap:
            merge, left = heapq.heappop(heap)
            right = after[left]
            if self._merges.get((ids[left], ids[right])) == merge:
                ids[left], ids[right] = merge[1], -1
                after[left], before[after[right]] = after[right], left
                offer(before[left])
                offer(left)
        return [id for id in ids if id >= 0]

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text of `ids`. Bytes that make no whole character become U+FFFD, and an unused id gives nothing."""
        return self.to_bytes(ids, skip_special_tokens=skip_special_tokens).decode(errors="replace")

    def to_bytes(self, ids: Any, *, skip_special_tokens: bool = False) -> bytes:
        """The UTF-8 of `ids`, which may begin or end inside a character."""
        wanted = [id for id in integers(ids, "decode") if not (skip_special_tokens and id in self._special)]
        return b"".join(_spelt(self._tokens.get(id, "")) for id in wanted)


def integers(ids: Any, what: str) -> list[int]:
    """Token ids from any kind of sequence or array."""
    try:
        found = [operator.index(id) for id in (ids.tolist() if hasattr(ids, "tolist") else ids)]
    except TypeError:
        raise ArgumentError(f"{what}: token ids must be a flat sequence of integers, not {ids!r:.60}.") from None
    if min(found, default=0) < 0:
        raise ArgumentError(f"{what}: {min(found)} is no token id, since none is negative.")
    return found


def _spelt(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF[letter] for letter in token)
    except KeyError:  # An added token is plain text.
        return token.encode(errors="surrogateescape")


def _unsupported(part: str, value: Any) -> FormatError:
    return FormatError(
        f"the tokenizer has the {part} {value!r}, which linmat does not implement. "
        "It reads byte-level BPE, as SmolLM2, Llama 3 and Qwen use it."
    )


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def _steps(stage: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    if stage is None:
        return []
    return [step for each in stage[key] for step in _steps(each, key)] if stage["type"] == "Sequence" else [stage]


def _normal_form(step: Mapping[str, Any]) -> Any:
    if step["type"] not in ("NFC", "NFD", "NFKC", "NFKD"):
        raise _unsupported("normalizer", step["type"])
    return step["type"]


def _isolated(pattern: re.Pattern[str], text: str) -> Iterator[str]:
    """The matches, and what lies between them."""
    reached = 0
    for match in pattern.finditer(text):
        yield text[reached : match.start()]
        yield match[0]
        reached = match.end()
    yield text[reached:]


def _splitters(steps: list[Mapping[str, Any]]) -> list[Splitter]:
    kinds = [step["type"] for step in steps]
    if kinds[-1:] != ["ByteLevel"] or kinds.count("ByteLevel") > 1:
        raise _unsupported("pre_tokenizer", kinds)
    splitters: list[Splitter] = []
    for step in steps:
        match step:
            case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
                pass
            case {"type": "Digits", "individual_digits": each}:
                pattern = r"\p{N}" if each else r"\p{N}+"
            case {"type": "ByteLevel"}:
                if step.get("add_prefix_space"):
                    splitters.append(lambda text: [text if text.startswith(" ") else f" {text}"])
                if not step.get("use_regex", True):
                    continue
                pattern = _GPT2_WORDS
            case _:
                raise _unsupported("pre_tokenizer", step)
        splitters.append(partial(_isolated, patterns.compiled(pattern)))
    return splitters


def _frame(steps: list[Mapping[str, Any]]) -> tuple[list[int], list[int]]:
    """The ids that go before any text, and those that go after it."""
    before: list[int] = []
    after: list[int] = []
    for step in steps:
        if step["type"] == "TemplateProcessing":
            sides: list[list[int]] = [[]]
            for item in step["single"]:
                if "Sequence" in item:
                    sides.append([])
                else:
                    sides[-1] += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
            first, last = sides
            before, after = first + before, after + last
        elif step["type"] != "ByteLevel":
            raise _unsupported("post_processor", step["type"])
    return before, after
