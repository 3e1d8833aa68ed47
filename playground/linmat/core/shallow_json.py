"""JSON from files and storage. Deep nesting overflows a browser's stack inside `json`, which ends Pyodide."""

from __future__ import annotations

import json
import re
from typing import Any

_MAX_DEPTH = 64
# A string's closing quote is optional, so that one which never ends is passed over once.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_STEP = {"[": 1, "{": 1, "]": -1, "}": -1}


def loads(text: str, **options: Any) -> Any:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += _STEP.get(token[0], 0)
        if depth > _MAX_DEPTH:
            raise ValueError(f"it nests more than {_MAX_DEPTH} levels deep")
    return json.loads(text, **options)
