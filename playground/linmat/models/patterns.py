"""A tokenizer's regular expression, for Python's `re`. The regex package has no WebAssembly wheel."""

from __future__ import annotations

import itertools
import re
import unicodedata
from functools import cache

from ..core.errors import FormatError

_SPACES = r"\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
"""Unicode's White_Space. Python's own class has four control characters more."""

_PLANES = (range(0x34000), range(0xE0000, 0xE0200))
"""All that lies outside is private or unassigned."""

# What Unicode 15 and 16 added to each class. The tokenizers package knows these, and Python 3.11 does not.
_RECENT = {
    "L": "1C89-1C8A A7CB-A7CD A7DA-A7DC 105C0-105F3 10D4A-10D65 10D6F-10D85 10EC2-10EC4 1123F-11240 11380-11389 "
    "1138B 1138E 11390-113B5 113B7 113D1 113D3 11BC0-11BE0 11F02 11F04-11F10 11F12-11F33 1342F 13441-13446 "
    "13460-143FA 16100-1611D 16D40-16D6C 18CFF 1B132 1B155 1DF25-1DF2A 1E030-1E06D 1E4D0-1E4EB 1E5D0-1E5ED "
    "1E5F0 2B739 2EBF0-2EE5D 31350-323AF",
    "M": "897 CF3 ECE 10D69-10D6D 10EFC-10EFF 11241 113B8-113C0 113C2 113C5 113C7-113CA 113CC-113D0 113D2 "
    "113E1-113E2 11F00-11F01 11F03 11F34-11F3A 11F3E-11F42 11F5A 13440 13447-13455 1611E-1612F 1E08F "
    "1E4EC-1E4EF 1E5EE-1E5EF",
    "N": "10D40-10D49 116D0-116E3 11BF0-11BF9 11F50-11F59 16130-16139 16D70-16D79 1CCF0-1CCF9 1D2C0-1D2D3 "
    "1E4F0-1E4F9 1E5F1-1E5FA",
    "P": "1B4E-1B4F 1B7F 10D6E 113D4-113D5 113D7-113D8 11B00-11B09 11BE1 11F43-11F4F 16D6D-16D6F 1E5FF",
    "S": "2427-2429 2FFC-2FFF 31E4-31E5 31EF 10D8E-10D8F 1CC00-1CCEF 1CD00-1CEB3 1F6DC 1F774-1F776 1F77B-1F77F "
    "1F7D9 1F8B2-1F8BB 1F8C0-1F8C1 1FA75-1FA77 1FA87-1FA89 1FA8F 1FAAD-1FAAF 1FABB-1FABF 1FAC6 1FACE-1FACF "
    "1FADA-1FADC 1FADF 1FAE8-1FAE9 1FAF7-1FAF8 1FBCB-1FBEF",
}
_PIECE = re.compile(r"\\p\{\w+\}|\\.|\[\^?|&&|.", re.DOTALL)


@cache
def _runs() -> list[tuple[str, int, int]]:
    """Each run of code points of one general category, with its first and its last."""
    runs = []
    for plane in _PLANES:
        start = plane.start
        for category, members in itertools.groupby(map(unicodedata.category, map(chr, plane))):
            stop = start + len(list(members))
            runs.append((category, start, stop - 1))
            start = stop
    return runs


@cache
def _members(name: str) -> str:
    """What stands between the brackets of a class that matches this general category."""
    if name[0] not in _RECENT:
        return ""
    runs = [(first, last) for category, first, last in _runs() if category.startswith(name)]
    for run in _RECENT.get(name, "").split():
        runs.append((int(run.partition("-")[0], 16), int(run.rpartition("-")[2], 16)))
    return "".join(rf"\U{first:08x}-\U{last:08x}" for first, last in runs)


def compiled(pattern: str) -> re.Pattern[str]:
    """From Oniguruma's syntax. What would mean something else in Python is refused."""
    pieces: list[str] = []
    in_class = False
    for piece in _PIECE.findall(pattern):
        if piece == r"\s" or piece.startswith(r"\p{"):
            members = _SPACES if piece == r"\s" else _members(piece[3:-1])
            if not members:
                raise _refusal(pattern, piece)
            piece = members if in_class else f"[{members}]"
        elif piece == r"\S" and not in_class:
            piece = f"[^{_SPACES}]"
        elif re.fullmatch(r"\\[^\Wrntfd]", piece) or piece in (("[", "[^", "&&") if in_class else ("^", "$")):
            raise _refusal(pattern, piece)
        elif piece == "+" and pieces[-1:] == ["}"] and not in_class:
            raise _refusal(pattern, "}+")
        elif piece in ("[", "[^", "]"):
            in_class = piece != "]"
        pieces.append(piece)
    try:
        return re.compile("".join(pieces))
    except re.error as error:
        raise _refusal(pattern, error.msg) from None


def _refusal(pattern: str, part: str) -> FormatError:
    return FormatError(f"the tokenizer splits text by the pattern {pattern!r}, and linmat does not implement: {part}.")
