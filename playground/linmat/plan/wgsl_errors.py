"""Points a WGSL compiler's complaint at the user's own line."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..core.errors import ArgumentError

Place = tuple[int, int]
"""A line and a column of the shader's text, counted from 1."""


class ShaderError(ArgumentError):
    """A shader does not compile. `line` and `column` count from 1, and are None if no one place is to blame."""

    def __init__(self, message: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(message)
        self.line = line
        self.column = column

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of Python's frames, which say nothing about the shader.
        return [f"ShaderError: {self}"]


class Source(NamedTuple):
    name: str
    text: str

    def position(self, offset: int) -> Place:
        return self.text.count("\n", 0, offset) + 1, offset - self.text.rfind("\n", 0, offset)

    def error(self, reason: str, place: Place | None) -> ShaderError:
        if place is None:
            return ShaderError(f"{self.name}: {reason}")
        line, column = min(max(place, (1, 1)), self.position(len(self.text.rstrip())))
        text = self.text.split("\n")[line - 1]
        indent = re.sub(r"[^\t]", " ", text[: column - 1])
        excerpt = f"{line:4} | {text}\n     | {indent}^"
        return ShaderError(f"{self.name}, line {line}: {reason}\n{excerpt}", line, column)


def read_report(report: str, text: str) -> tuple[str, Place | None]:
    """The reason and the place in a report on `text` from naga (wgpu, Firefox), Dawn (Chromium) or WebKit."""
    if found := re.search(r"([^\n]*)\n\s*┌─ \w*:(\d+):(\d+)", report):
        return _read_naga(found, report[found.end() :], text.split("\n"))
    if found := re.search(r"(?:^|:)(\d+):(\d+):? (?!warning|note)(?:error: )?(.*)", report, re.MULTILINE):
        return found[3].strip(), (int(found[1]), int(found[2]))
    cause = re.split(r"\bIn (?:wgpu|Device::)\w+|a shader failed:", report.partition("- While ")[0])[-1]
    return ": ".join(dict.fromkeys(line.strip(" =") for line in cause.splitlines() if line.strip())), None


def _read_naga(head: re.Match[str], excerpt: str, lines: list[str]) -> tuple[str, Place]:
    """naga's first place may be only the function, or where a value was made. The fault is at its last caret."""
    headline = head[1].rpartition("error: ")[2].strip()
    place, label, notes = (int(head[2]), int(head[3])), "", []
    number, width = 0, 0
    for row in excerpt.splitlines():
        if quoted := re.match(r"\s*(\d+) │", row):
            number, width = int(quoted[1]), len(row.rstrip())
        elif (marked := re.fullmatch(r"[\s│]*(\^[ ^]*)(.*)", row)) and 0 < number <= len(lines):
            # The margin's width varies, so columns are counted from the end of the line.
            place = number, max(len(lines[number - 1].rstrip()) - width + marked.start(1) + 1, 1)
            label = marked[2]
        elif note := re.match(r"\s*= (.*)", row):
            notes.append(note[1])
    reasons = [headline, *notes] if headline.endswith("is invalid") else [headline]
    if label and label not in headline and not label.startswith("naga::"):
        reasons.append(label)
    return ": ".join(reasons), place
