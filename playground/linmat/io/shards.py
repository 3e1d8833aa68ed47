"""Which files make a checkpoint: one safetensors file, or the shards that an index lists."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath

from ..core import shallow_json
from ..core.errors import FormatError

INDEX_SUFFIX = ".index.json"
WEIGHTS = "model.safetensors"
INDEX = WEIGHTS + INDEX_SUFFIX


def entry_of(folder: Path) -> Path:
    """The folder's index or its one file. Hugging Face's names come first."""
    for pattern in (WEIGHTS, INDEX, f"*.safetensors{INDEX_SUFFIX}", "*.safetensors"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) == 1 and not found[0].match("*-of-*.safetensors"):
            return found[0]
        if found:
            names = [path.name for path in found[:4]]
            raise FormatError(f"{folder} has {names}, and no one index for them. Pass the file that you mean.")
    raise FormatError(f"{folder} has no safetensors file and no index. linmat never loads pickled .bin weights.")


def read_index(index: Path) -> dict[str, str]:
    """For each tensor, the name of a file beside the index. That may be a link, as in Hugging Face's cache."""
    try:
        content = shallow_json.loads(index.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise FormatError(f"{index} is not valid JSON in UTF-8: {error}") from None
    places = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise FormatError(f"{index} lacks a weight_map from tensors to file names.")
    for name in set(places.values()):
        # Windows' rules know both separators, and drives.
        if PureWindowsPath(name).name != name or name in ("", "..") or "\0" in name:
            raise FormatError(f"{index} lists the shard {name!r}, which is not a file beside it.")
    return places


def shard_names(index: Path) -> list[str]:
    return sorted(set(read_index(index).values()))


def shard(index: Path, name: str) -> Path:
    if not (path := index.with_name(name)).is_file():
        raise FormatError(f"{index.parent} lacks the shard {name}, which {index.name} lists. Download it again.")
    return path
