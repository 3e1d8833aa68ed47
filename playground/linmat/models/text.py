"""`Text`: all that a model needs besides its weights, from Hugging Face's files or from GGUF's metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core import shallow_json
from ..core.errors import FormatError
from .tokenizer import Tokenizer

OPTIONAL_FILES = ("tokenizer_config.json", "generation_config.json", "special_tokens_map.json", "chat_template.jinja")

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = ("llama-bpe", "llama3", "llama-v3")
_QWEN = ("qwen2", "deepseek-r1-qwen")
_CONTROL, _USER_DEFINED = 3, 4
# A GGUF file names one end of text, and its model may well use another of these.
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")


class Text:
    def __init__(
        self, description: Any, template: str | None, special_tokens: Mapping[str, str], stop_ids: list[int]
    ) -> None:
        self.tokenizer = Tokenizer(description)
        self.template, self.special_tokens, self.stop_ids = template, special_tokens, stop_ids
        # As bytes, it takes a tenth of the memory.
        self.saved = json.dumps([description, template, special_tokens, stop_ids], separators=(",", ":")).encode()


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise FormatError(f"{path} is missing.") from None
    except UnicodeDecodeError as error:
        raise FormatError(f"{path} is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise FormatError(f"{path} holds zero bytes, so it is UTF-16 or no text at all. Save it as UTF-8.")
    return text


def _number(text: str) -> int | float:
    """JSON has one kind of number, and some tools write every count as 6.0."""
    value = float(text)
    return int(value) if value.is_integer() else value


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = shallow_json.loads(text, parse_float=_number)
    except ValueError as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise FormatError(f"{path} must hold a JSON object, not {content!r:.40}.")
    return content


def from_folder(folder: Path) -> Text:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    if not (folder / "tokenizer.json").exists():
        raise FormatError(f"{folder} lacks tokenizer.json. linmat reads no other form, such as tokenizer.model.")
    settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    special = {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    elif isinstance(template, list):
        defaults = [each for each in template if isinstance(each, dict) and each.get("name") == "default"]
        template = defaults[0].get("template") if defaults else None
    description = read_json(folder / "tokenizer.json")

    ends = optional("generation_config.json").get("eos_token_id")
    ends = optional("config.json").get("eos_token_id") if ends is None else ends
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if not all(type(id) is int for id in ends):
        raise FormatError(f"{folder} has eos_token_id = {ends!r:.60}, which must be integers.")
    added = [token for token in description.get("added_tokens") or [] if isinstance(token, dict)]
    ends += [token.get("id") for token in added if token.get("content") == special.get("eos_token")]
    return Text(description, template, special, ends)


def _pre_tokenizers(name: Any) -> list[dict[str, Any]]:
    """GGUF gives only a name for how text is cut into words."""
    if name == "gpt-2":
        return [{"type": "ByteLevel"}]
    if name == "smollm":
        return [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}]
    if name in _QWEN or name in _LLAMA3:
        pattern = _WORDS.replace("DIGITS", r"\p{N}" if name in _QWEN else r"\p{N}{1,3}")
        split = {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}
        return [split, {"type": "ByteLevel", "use_regex": False}]
    raise FormatError(
        f"the GGUF file has tokenizer.ggml.pre = {name!r}, and linmat implements only gpt-2, smollm, llama-bpe, qwen2."
    )


def from_gguf(metadata: Mapping[str, Any]) -> Text:
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if values.get("model") != "gpt2":
        raise FormatError(
            f"the GGUF file has tokenizer.ggml.model = {values.get('model')!r}, and linmat implements only 'gpt2', "
            "which is byte-level BPE."
        )
    try:
        return _from_gguf(values)
    except (KeyError, IndexError, TypeError) as error:
        raise FormatError(f"the GGUF file's tokenizer is damaged: {type(error).__name__}: {error}") from None


def _from_gguf(values: Mapping[str, Any]) -> Text:
    name, tokens = values.get("pre"), values["tokens"]
    added = [
        {"id": id, "content": tokens[id], "special": kind == _CONTROL}
        for id, kind in enumerate(values.get("token_type", []))
        if kind in (_CONTROL, _USER_DEFINED)
    ]
    ids = {role: values[f"{role}_token_id"] for role in ("bos", "eos", "eot", "eom") if f"{role}_token_id" in values}
    frame: list[dict[str, Any]] = [{"Sequence": {}}]
    if values.get("add_bos_token", name in _LLAMA3):
        frame.insert(0, {"SpecialToken": {"id": "bos"}})
    if values.get("add_eos_token"):
        frame.append({"SpecialToken": {"id": "eos"}})
    framing = {role: {"ids": [id]} for role, id in ids.items()}
    vocabulary = {token: id for id, token in enumerate(tokens)}
    description = {
        "model": {"vocab": vocabulary, "merges": values.get("merges", []), "ignore_merges": name in _LLAMA3},
        "added_tokens": added,
        "normalizer": {"type": "NFC"} if name in _QWEN else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _pre_tokenizers(name)},
        "post_processor": {"type": "TemplateProcessing", "single": frame, "special_tokens": framing},
        "decoder": {"type": "ByteLevel"},
    }
    ends = [id for role, id in ids.items() if role != "bos"]
    ends += [token["id"] for token in added if token["special"] and token["content"] in _ENDS]
    special = {f"{role}_token": tokens[id] for role, id in ids.items()}
    return Text(description, values.get("tokenizer.chat_template"), special, ends)
