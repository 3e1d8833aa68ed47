"""Lines, bars and grids, as Vega-Lite. The specs hold no None, which the browser's kernel would drop.

A name is drawn as the text of a mark, since an axis would cut a long one. As a key of one of Vega's scales it gets a
prefix, and as a title a space, or "constructor" would break the chart.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from linmat.display.charts import Chart, fitted
from linmat.display.markup import BLUE, ORANGE, figure, rgba

_MOST_ROWS = 14
_GREY = "#8a8a8a"
_COLOURS = [rgba(ORANGE, 1), rgba(BLUE, 1), "#1fa37a", "#a463d6", _GREY]
# In SVG, currentColor follows the page's theme.
_TEXT = {"type": "text", "color": "currentColor", "fontSize": 11}
# The letters that fit across a phone.
_NAME_LETTERS, _TITLE_LETTERS = 48, 38
# In pixels.
_LINE, _BAR, _CELL, _GAP = 15, 16, 22, 8


def _chart(title: str, note: str, rows: list[dict[str, Any]], width: int, legend: bool = False, **spec: Any) -> Chart:
    heading = {"text": _title(title, _TITLE_LETTERS), "anchor": "start", "frame": "bounds"}
    if note:
        heading |= {"subtitle": _title(note, _NAME_LETTERS), "subtitleColor": rgba(ORANGE, 1)}
    return Chart(
        {
            "$schema": "https://vega.github.io/schema/vega-lite/v5.json",
            "description": f"{title}. {note}" if note else title,
            "title": heading,
            "background": "transparent",
            # SVG stays sharp, and a screen reader can read its marks.
            "usermeta": {"embedOptions": {"renderer": "svg"}},
            "config": {
                "view": {"strokeWidth": 0},
                "axis": {"gridColor": _GREY, "gridOpacity": 0.2},
                "legend": {"disable": not legend, "orient": "top", "labelLimit": 0, "labelFontSize": 12},
            },
            "data": {"values": rows},
            **fitted(width),
            **spec,
        }
    )


def _title(text: str, letters: int) -> list[str]:
    return [f"{line} " for line in _wrapped(text, letters)]


def _wrapped(text: str, letters: int) -> list[str]:
    """All of `text`, in lines. textwrap would count capitals, Chinese and emoji as narrow letters."""

    def length(part: str) -> float:
        return sum(map(_width, part.rstrip()))

    wrapped = [""]
    for word in re.findall(r"\S+ ?", " ".join(text.split())):
        for piece in [word] if length(word) <= letters else word:
            if length(wrapped[-1] + piece) > letters:
                wrapped.append("")
            wrapped[-1] += piece
    return [line.strip() for line in wrapped]


def _width(letter: str) -> float:
    if unicodedata.east_asian_width(letter) in "WF" or letter in "MWmw@%":
        return 2
    return 1.4 if letter.isupper() or letter.isdigit() else 1


def _stacked(names: Iterable[str], heights: Iterable[int]) -> tuple[dict[str, Any], list[int], int]:
    """A layer with each name above a strip of that height, the top of each strip, and the height of the whole."""
    rows, tops, y = [], [], 0
    for name, height in zip(names, heights, strict=True):
        text = _wrapped(name, _NAME_LETTERS)
        rows.append({"text": text, "top": y + 2})
        tops.append(y + _LINE * len(text) + 2)
        y = tops[-1] + height + _GAP
    mark = {**_TEXT, "fontSize": 12, "align": "left", "baseline": "top", "lineHeight": _LINE, "x": 2}
    encoding = {"y": _pixels("top"), "text": {"field": "text"}}
    return {"data": {"values": rows}, "mark": mark, "encoding": encoding}, tops, y


def _pixels(field: str) -> dict[str, Any]:
    return {"value": {"expr": f"datum.{field}"}}


def _colour(names: list[str]) -> dict[str, Any]:
    """For rows whose "series" is the `_key` of one of `names`."""
    colours = _COLOURS if len(names) > 1 else [rgba(BLUE, 1)]
    scale = {"domain": list(map(_key, names)), "range": colours}
    colour: dict[str, Any] = {"field": "series", "type": "nominal", "title": "", "scale": scale}
    if any(names):
        fits = sum(len(name) + 6 for name in names) <= _TITLE_LETTERS
        colour["legend"] = {"labelExpr": "slice(datum.value, 1)", "direction": "horizontal" if fits else "vertical"}
    return colour


def _key(name: object) -> str:
    return f":{name}"


def lines(
    title: str,
    series: Mapping[str, ArrayLike],
    *,
    x: str,
    y: str = "",
    at: ArrayLike | None = None,
    log: bool = False,
    note: str = "",
) -> Chart:
    """One line for each of `series`, over the positions `at` or 0, 1, 2 and so on. `log` is for both axes."""
    rows = [
        {"series": _key(name), "x": float(position), "y": float(value)}
        for name, values in series.items()
        for position, value in zip(
            range(np.size(values)) if at is None else np.ravel(at), np.ravel(values), strict=True
        )
        if np.isfinite(value)
    ]
    kind = "log" if log else "linear"
    ticks = {"tickCount": 8} if at is None else {"values": np.ravel(at).tolist()}
    encoding = {
        "x": {"field": "x", "type": "quantitative", "title": x, "scale": {"type": kind, "nice": False}, "axis": ticks},
        "y": {"field": "y", "type": "quantitative", "title": y, "scale": {"type": kind}, "axis": {"tickCount": 5}},
        "color": _colour(list(map(str, series))),
    }
    mark = {"type": "line", "strokeWidth": 1.5, "strokeJoin": "round", "point": at is not None}
    return _chart(title, note, rows, 650, legend=True, height=190, mark=mark, encoding=encoding)


def points(title: str, values: Mapping[str, tuple[float, float]], *, x: str, y: str) -> Chart:
    """One named point for each of `values`."""
    rows = [{"name": name, "x": float(across), "y": float(up)} for name, (across, up) in values.items()]
    encoding = {
        axis: {"field": axis, "type": "quantitative", "title": label, "scale": {"padding": 24}}
        for axis, label in {"x": x, "y": y}.items()
    }
    dots = {"mark": {"type": "point", "filled": True, "size": 90, "color": rgba(BLUE, 1)}}
    names = {"mark": {**_TEXT, "dy": -12}, "encoding": {"text": {"field": "name"}}}
    return _chart(title, "", rows, 460, height=240, encoding=encoding, layer=[dots, names])


def bars(
    title: str, values: Mapping[str, float] | Mapping[str, Mapping[str, float]], *, unit: str, note: str = ""
) -> Chart:
    """One bar for each of `values`, or one group of bars for each where they are dictionaries."""
    groups = [group if isinstance(group, Mapping) else {"": group} for group in values.values()]
    series = list(dict.fromkeys(name for group in groups for name in group))
    names, tops, height = _stacked(map(str, values), [_BAR * len(group) for group in groups])
    rows: list[dict[str, Any]] = [
        {
            "series": _key(name),
            "top": top + _BAR * place,
            "value": _length(value),
            "end": max(_length(value), 0),
            "label": _number(value),
            "spoken": f"{heading} {name}: {_number(value)}",
        }
        for heading, group, top in zip(values, groups, tops, strict=True)
        for place, (name, value) in enumerate(group.items())
    ]
    room = {"domainMax": 1.18 * max([0, *(row["end"] for row in rows)]), "nice": False}
    along = {"type": "quantitative", "title": unit, "scale": room, "axis": {"tickCount": 6, "grid": False}}
    bar = {
        "x": {"field": "value", **along},
        "x2": {"datum": 0},
        "y": _pixels("top"),
        "y2": _pixels(f"top + {_BAR - 2}"),
        "color": _colour(list(map(str, series))),
        "description": {"field": "spoken"},
    }
    number = {"x": {"field": "end", **along}, "y": _pixels(f"top + {_BAR // 2}"), "text": {"field": "label"}}
    layers = [
        {"mark": "rect", "encoding": bar},
        {"mark": {**_TEXT, "align": "left", "dx": 4}, "encoding": number},
        names,
    ]
    return _chart(title, note, rows, 560, legend=len(series) > 1, height=height, layer=layers)


def _length(value: float) -> float:
    """Infinity and NaN get a label, but no bar."""
    return float(value) if np.isfinite(value) else 0.0


def _number(value: float) -> str:
    if 0 < abs(value) < 0.01:
        return f"{value:.2g}"
    return figure(value) if value >= 1 else f"{value:.2f}"


def grid(title: str, similarities: ArrayLike, names: Sequence[str]) -> Chart:
    """A square matrix of values up to 1. Rows are named and numbered, and columns have the same numbers."""
    labels = [f"{i}. {name}" for i, name in enumerate(names[:_MOST_ROWS], start=1)]
    count = len(labels)
    named, tops, height = _stacked(labels, [_CELL] * count)
    rows = [
        {"top": tops[i], "column": j + 1, "value": float(value)}
        for (i, j), value in np.ndenumerate(np.asarray(similarities)[:count, :count])
    ]
    numbers = {"title": "", "ticks": False, "domain": False, "orient": "top", "labelAngle": 0, "labelFontSize": 12}
    across = {"field": "column", "type": "ordinal", "axis": numbers}
    strength = {"domain": [0, 0.6], "range": [0.04, 0.85], "clamp": True}
    shade = {
        "x": across,
        "y": _pixels("top"),
        "y2": _pixels(f"top + {_CELL}"),
        "opacity": {"field": "value", "type": "quantitative", "scale": strength},
    }
    number = {
        "x": across,
        "y": _pixels(f"top + {_CELL // 2}"),
        "text": {"field": "value", "type": "quantitative", "format": ".2f"},
    }
    layers = [
        {"mark": {"type": "rect", "color": rgba(BLUE, 1)}, "encoding": shade},
        {"mark": {**_TEXT, "fontSize": {"expr": f"min(11, width / {count} / 2.5)"}}, "encoding": number},
        named,
    ]
    heading = title if count == len(names) else f"{title}: the first {count}"
    return _chart(heading, "", rows, max(44 * count, 400), height=height, layer=layers)
