"""The stored form of tuning's results: JSON, with the name of a variant for each field of `Tuning` that changed."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ...core import shallow_json
from .driver import Notes

_FORMAT = 1


def read(notes: Notes | None) -> Mapping[str, object]:
    """Nothing, if the text is damaged or from a later version: the defaults are always right."""
    try:
        stored = shallow_json.loads(notes.read() if notes else "")
    except ValueError:
        return {}
    known = isinstance(stored, dict) and stored.get("format") == _FORMAT
    return stored["winners"] if known and isinstance(stored.get("winners"), dict) else {}


async def write(notes: Notes | None, winners: Mapping[str, str], block: bool) -> bool:
    return notes is not None and await notes.write(json.dumps({"format": _FORMAT, "winners": winners}), block)
