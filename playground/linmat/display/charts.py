"""Charts as Vega-Lite, which JupyterLab and JupyterLite draw with no network, in the colours of their theme."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .markup import BLUE, ORANGE, figure, rgba

MIME_TYPE = "application/vnd.vegalite.v5+json"
_GREY = "#8a8a8a"
_BESIDE_CHART = 84
"""The pixels that JupyterLab takes from a phone's width."""


@dataclass(frozen=True, repr=False)
class Chart:
    spec: dict[str, Any]

    def __repr__(self) -> str:
        return f"<Chart: {self.spec['description']}>"

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> tuple[dict[str, Any], ...]:
        # The menu of actions would link to an editor on the web.
        return {MIME_TYPE: self.spec}, {MIME_TYPE: {"embed_options": {"actions": False}}}


def fitted(width: int) -> dict[str, Any]:
    """The part of a spec that makes the whole chart `width` pixels wide, or as wide as a phone's notebook."""
    # Vega-Lite's own "container" is 0 for a cell that is out of sight.
    narrower = f"clamp(windowSize()[0] - {_BESIDE_CHART}, 240, {width}) || {width}"
    return {
        "width": width,
        "autosize": {"type": "fit-x", "contains": "padding"},
        "params": [{"name": "width", "expr": narrower}],
    }


class Point(NamedTuple):
    label: str
    flop_per_byte: float
    gflop_per_s: float
    numpy_gflop_per_s: float


def roofline(name: str, points: Sequence[Point], gb_per_s: float, peak: float) -> Chart:
    ridge = peak / gb_per_s
    left = min(ridge, *(point.flop_per_byte for point in points)) / 2
    right = max(ridge, *(point.flop_per_byte for point in points)) * 2
    roof: list[dict[str, Any]] = [{"x": x, "y": min(peak, x * gb_per_s)} for x in (left, ridge, right)]
    dots: list[dict[str, Any]] = [
        {"work": point.label, "library": library, "x": point.flop_per_byte, "y": rate}
        for point in points
        for library, rate in ((name, point.gflop_per_s), ("NumPy", point.numpy_gflop_per_s))
    ]
    rates = [row["y"] for row in (*roof, *dots)]

    def axis(field: str, title: str, low: float, high: float) -> dict[str, Any]:
        ticks = [m * 10.0**e for e in range(-4, 8) for m in (1, 3) if low <= m * 10.0**e <= high]
        return {
            "field": field,
            "type": "quantitative",
            "scale": {"type": "log", "domain": [low, high], "nice": False},
            "axis": {"title": title, "values": ticks, "format": ",~r", "gridColor": _GREY, "gridOpacity": 0.2},
        }

    colours = {"domain": [name, "NumPy"], "range": [rgba(BLUE, 1), rgba(ORANGE, 1)]}
    shapes = ["triangle-up", "triangle-down", "circle", "diamond", "cross", "square", "triangle-right"]
    marks = {
        "color": {"field": "library", "type": "nominal", "scale": colours, "title": "Library"},
        "shape": {
            "field": "work",
            "type": "nominal",
            "scale": {"domain": [point.label for point in points], "range": shapes},
            "legend": {"title": "Work", "symbolFillColor": _GREY},
        },
        "tooltip": [
            {"field": "work"},
            {"field": "library"},
            {"field": "y", "type": "quantitative", "title": "GFLOP/s", "format": ",.3~r"},
        ],
    }
    limits = [f"The roof: a copy at {figure(gb_per_s)} GB/s,", f"and the best float32 rate, {figure(peak)} GFLOP/s"]
    return Chart(
        {
            "$schema": "https://vega.github.io/schema/vega-lite/v5.json",
            "description": f"roofline of {name}",
            "title": {"text": "Roofline", "subtitle": limits, "subtitleColor": _GREY, "anchor": "start"},
            **fitted(560),
            "height": 280,
            "background": "transparent",
            "config": {"legend": {"labelLimit": 220, "orient": "bottom", "direction": "vertical"}},
            "encoding": {
                "x": axis("x", "FLOP per byte moved", left, right),
                "y": axis("y", "GFLOP/s", min(rates) / 1.5, max(rates) * 1.5),
            },
            "layer": [
                {"data": {"values": roof}, "mark": {"type": "line", "color": _GREY}},
                {
                    "data": {"values": dots},
                    "mark": {"type": "point", "filled": True, "size": 110, "opacity": 0.9},
                    "encoding": marks,
                },
            ],
        }
    )
