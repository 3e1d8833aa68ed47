"""Lines, bars and grids, as Vega-Lite. The specs hold no None, which the browser's kernel would drop."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from linmat.display.charts import Chart
from linmat.display.markup import BLUE, ORANGE, figure, rgba

_MOST_ROWS = 14
_GREY = "#8a8a8a"
_COLOURS = [rgba(ORANGE, 1), rgba(BLUE, 1), "#1fa37a", "#a463d6", _GREY]
_NAMES = {"title": "", "ticks": False, "labelPadding": 6, "labelAngle": 0, "labelFontSize": 12}
# In SVG, currentColor follows the page's theme.
_TEXT = {"type": "text", "color": "currentColor", "fontSize": 11}


def _chart(title: str, rows: list[dict[str, Any]], legend: bool = False, **spec: Any) -> Chart:
    return Chart(
        {
            "$schema": "https://vega.github.io/schema/vega-lite/v5.json",
            "description": title,
            "title": {"text": title, "anchor": "start", "limit": 600},
            "background": "transparent",
            # SVG stays sharp, and a screen reader can read its marks.
            "usermeta": {"embedOptions": {"renderer": "svg"}},
            "config": {
                "view": {"strokeWidth": 0},
                "axis": {"gridColor": _GREY, "gridOpacity": 0.2, "labelLimit": 260},
                "legend": {"disable": not legend, "orient": "top", "labelLimit": 260, "labelFontSize": 12},
            },
            "data": {"values": rows},
            **spec,
        }
    )


def _colour(names: list[str]) -> dict[str, Any]:
    colours = _COLOURS if len(names) > 1 else [rgba(BLUE, 1)]
    return {"field": "series", "type": "nominal", "title": "", "scale": {"domain": names, "range": colours}}


def lines(
    title: str, series: Mapping[str, ArrayLike], *, x: str, y: str = "", at: ArrayLike | None = None, log: bool = False
) -> Chart:
    """One line for each of `series`, over the positions `at` or 0, 1, 2 and so on. `log` is for both axes."""
    rows = [
        {"series": name, "x": float(position), "y": float(value)}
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
        "color": _colour(list(series)),
    }
    mark = {"type": "line", "strokeWidth": 1.5, "strokeJoin": "round", "point": at is not None}
    return _chart(title, rows, legend=True, width=600, height=190, mark=mark, encoding=encoding)


def points(title: str, values: Mapping[str, tuple[float, float]], *, x: str, y: str) -> Chart:
    """One named point for each of `values`."""
    rows = [{"name": name, "x": float(across), "y": float(up)} for name, (across, up) in values.items()]
    encoding = {
        axis: {"field": axis, "type": "quantitative", "title": label, "scale": {"padding": 24}}
        for axis, label in {"x": x, "y": y}.items()
    }
    dots = {"mark": {"type": "point", "filled": True, "size": 90, "color": rgba(BLUE, 1)}}
    names = {"mark": {"type": "text", "dy": -12}, "encoding": {"text": {"field": "name"}}}
    return _chart(title, rows, height=240, encoding=encoding, layer=[dots, names])


def bars(title: str, values: Mapping[str, float] | Mapping[str, Mapping[str, float]], *, unit: str) -> Chart:
    """One bar for each of `values`, or one group of bars for each where they are dictionaries."""
    rows: list[dict[str, Any]] = [
        {"name": name, "series": series, "value": float(value), "end": max(float(value), 0), "label": _number(value)}
        for name, group in values.items()
        for series, value in (group.items() if isinstance(group, Mapping) else [("", group)])
    ]
    names = list(dict.fromkeys(row["series"] for row in rows))
    room = {"domainMax": 1.12 * max([0, *(row["end"] for row in rows)]), "nice": False}
    along = {"type": "quantitative", "title": unit, "scale": room, "axis": {"tickCount": 6}}
    encoding: dict[str, Any] = {"y": {"field": "name", "type": "nominal", "sort": list(values), "axis": _NAMES}}
    if len(names) > 1:
        encoding["yOffset"] = {"field": "series", "sort": names}
    layers = [
        {"mark": "bar", "encoding": {"x": {"field": "value", **along}, "color": _colour(names)}},
        {
            "mark": {**_TEXT, "align": "left", "dx": 4},
            "encoding": {"x": {"field": "end", **along}, "text": {"field": "label"}},
        },
    ]
    height = 16 * len(rows) + 12 * len(values)
    return _chart(title, rows, legend=len(names) > 1, width=440, height=height, encoding=encoding, layer=layers)


def _number(value: float) -> str:
    return figure(value) if value >= 1 else f"{value:.2f}"


def grid(title: str, similarities: ArrayLike, names: Sequence[str]) -> Chart:
    """A square matrix of values up to 1. Rows are named and numbered, and columns have the same numbers."""
    labels = [f"{i}. {name}" for i, name in enumerate(names[:_MOST_ROWS], start=1)]
    count = len(labels)
    rows = [
        {"row": labels[i], "column": j + 1, "value": float(value)}
        for (i, j), value in np.ndenumerate(np.asarray(similarities)[:count, :count])
    ]
    encoding = {
        "x": {"field": "column", "type": "ordinal", "axis": {**_NAMES, "domain": False, "orient": "top"}},
        "y": {"field": "row", "type": "nominal", "sort": labels, "axis": {**_NAMES, "domain": False}},
    }
    strength = {"domain": [0, 0.6], "range": [0.04, 0.85], "clamp": True}
    shade = {"opacity": {"field": "value", "type": "quantitative", "scale": strength}}
    number = {"text": {"field": "value", "type": "quantitative", "format": ".2f"}}
    layers = [
        {"mark": {"type": "rect", "color": rgba(BLUE, 1)}, "encoding": shade},
        {"mark": _TEXT, "encoding": number},
    ]
    heading = title if count == len(names) else f"{title}: the first {count}"
    return _chart(heading, rows, width=44 * count, height=28 * count, encoding=encoding, layer=layers)
