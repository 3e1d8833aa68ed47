"""The `%%text` cell magic, so that visitors type their words as they are, with no quotes or escapes."""

import keyword
from typing import Any

from IPython import get_ipython
from IPython.core.error import UsageError

_typed = ""


def text(line: str, cell: str) -> None:
    """`%%text NAME` keeps the rest of the cell in the variable NAME, as a string."""
    name = line.strip()
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"The first line must be %%text and a Python name, not {name!r}. Write your text below it.")
    first_line, _, rest = _typed.lstrip().partition("\n")
    words = (rest if first_line.startswith("%%text") else cell).strip()
    if not words:
        raise UsageError(f"Write some text below %%text {name}.")
    get_ipython().user_ns[name] = words


def _note_cell(info: Any) -> None:
    """Before a magic sees its cell, IPython takes away what looks like a prompt, such as a line's leading `...`."""
    global _typed
    _typed = info.raw_cell or ""


def register() -> None:
    if shell := get_ipython():
        shell.register_magic_function(text, "cell")
        shell.events.register("pre_run_cell", _note_cell)
