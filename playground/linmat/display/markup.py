"""HTML in which all text is escaped unless it was made here.

Text keeps the page's colour, and every other colour is translucent, so that one output suits light and dark themes.
Styles are inline, because Jupyter strips style sheets from a notebook that it does not trust.
"""

from __future__ import annotations

import html
import math
from collections.abc import Container, Iterable, Sequence

BLUE = (47, 128, 237)
ORANGE = (235, 104, 32)
RULE = "1px solid rgba(128,128,128,0.35)"


class Html(str):
    """Markup that is safe as it stands."""

    def _repr_html_(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        # A notebook saves this beside the markup.
        return f"<{len(self):,} characters of HTML>"


def escaped(content: object) -> str:
    # Jupyter would typeset what lies between two dollar signs, unless they are in different elements.
    return content if isinstance(content, Html) else html.escape(str(content)).replace("$", "<span>$</span>")


def tag(name: str, *content: object, style: str = "", **attributes: str) -> Html:
    named = {"style": style, **attributes}
    listed = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in named.items() if value)
    if name == "img":
        return Html(f"<img{listed}>")
    inside = "".join(map(escaped, content))
    return Html(f"<{name}{listed}>{inside}</{name}>")


def rgba(colour: Sequence[int], opacity: float) -> str:
    return f"rgba({','.join(map(str, colour))},{opacity:.2f})"


def card(kind: str, title: str, facts: str, *parts: Html) -> Html:
    heading = tag("div", tag("strong", title), " ", tag("span", facts, style="opacity:0.75"), style="margin:4px 0")
    return tag("div", heading, *parts, class_=f"linmat linmat-{kind}", style="overflow-x:auto")


def note(*content: object) -> Html:
    return tag("div", *content, style="opacity:0.75;font-size:12px;margin:4px 0")


def grid(rows: Iterable[Html]) -> Html:
    return tag("table", *rows, style="border-collapse:collapse;margin:4px 0;table-layout:auto;font-size:13px")


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numbers: Container[int] = (), prose: Container[int] = ()
) -> Html:
    """`numbers` are the columns to set flush right, and `prose` those that may wrap."""

    def style_of(column: int) -> str:
        side = "right" if column in numbers else "left"
        wrapping = "" if column in prose else ";white-space:nowrap"
        return f"padding:4px 8px;border-bottom:{RULE};text-align:{side}{wrapping}"

    def line(name: str, cells: Sequence[object]) -> Html:
        styled = [tag(name, cell, style=style_of(column)) for column, cell in enumerate(cells)]
        return tag("tr", *styled, style="background-color:transparent")

    return grid([tag("thead", line("th", header)), tag("tbody", *(line("td", row) for row in rows))])


def bar(fraction: float, text: str) -> Html:
    """`text`, then a bar that is full at 1."""
    length = round(48 * min(max(fraction, 0), 1))
    style = f"display:inline-block;height:10px;width:{length}px;margin:0 {48 - length}px 0 8px;background-color:"
    return tag("span", text, tag("span", style=style + rgba(BLUE, 0.85)))


def figure(value: float) -> str:
    """Three significant digits or more, with no exponent."""
    exponent = math.floor(math.log10(value)) if 0 < value < math.inf else 2
    decimals = max(2 - exponent, 0)
    return f"{value:,.{decimals}f}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{figure(seconds)} s"
    if seconds >= 1e-3:
        return f"{figure(seconds * 1e3)} ms"
    return f"{figure(seconds * 1e6)} µs"


def size(nbytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= scale:
            return f"{figure(nbytes / scale)} {unit}"
    return f"{nbytes} bytes"
