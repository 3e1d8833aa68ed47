"""What a benchmark found, as values, JSON, a table and a roofline chart."""

from __future__ import annotations

import platform
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..backends.cpu.threads import get_num_threads
from ..core.version import VERSION
from ..display import charts, markup
from ..engine.device import Device

_HEADER = ("Work", "Shape", "Time", "GFLOP/s", "GB/s", "vs NumPy", "vs copy")


@dataclass(frozen=True)
class Measurement:
    """One workload. Both ratios are of speeds, so more is better."""

    operation: str
    label: str
    dtype: str
    shape: tuple[int, ...]
    """(rows, in_features, out_features) for a product, else (rows, width)."""
    seconds: float
    gflop_per_s: float
    gb_per_s: float
    """Counts each operand and the result once."""
    flop_per_byte: float
    numpy_seconds: float
    numpy_rows: int
    """How many of the rows NumPy did. Its time is scaled up to all of them."""
    vs_numpy: float
    vs_copy: float
    error: float
    """The relative error of sampled rows, against float64."""


@dataclass(frozen=True, repr=False)
class Results:
    """Prints as a table. A notebook shows the table and the roofline chart."""

    device: Device
    measurements: tuple[Measurement, ...]

    @property
    def copy_gb_per_s(self) -> float:
        """The bytes that a copy on the device reads and writes."""
        return next(row.gb_per_s for row in self.measurements if row.operation == "copy")

    @property
    def peak_gflop_per_s(self) -> float:
        """The best float32 rate that was measured."""
        return max(row.gflop_per_s for row in self.measurements if row.dtype == "float32")

    def to_dict(self) -> dict[str, Any]:
        """What `linmat bench --json` prints."""
        return {
            "linmat": VERSION,
            "python": platform.python_version(),
            "numpy": np.__version__,
            "cpu_threads": get_num_threads(),
            "device": {name: getattr(self.device, name) for name in ("name", "kind", "description", "is_software")},
            "copy_gb_per_s": self.copy_gb_per_s,
            "peak_gflop_per_s": self.peak_gflop_per_s,
            "measurements": [{**asdict(row), "shape": list(row.shape)} for row in self.measurements],
        }

    def roofline(self) -> charts.Chart:
        """Speed against work per byte, under the roof that the copy and the best float32 product set."""
        points = [
            charts.Point(row.label, row.flop_per_byte, row.gflop_per_s, row.gflop_per_s / row.vs_numpy)
            for row in self.measurements
            if row.gflop_per_s
        ]
        name = f"linmat on {self.device}{' (software)' * self.device.is_software}"
        return charts.roofline(name, points, self.copy_gb_per_s, self.peak_gflop_per_s)

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (
                row.label,
                "×".join(map(str, row.shape)),
                markup.duration(row.seconds),
                markup.figure(row.gflop_per_s) if row.gflop_per_s else "",
                markup.figure(row.gb_per_s),
                f"{markup.figure(row.vs_numpy)}×",
                f"{row.vs_copy:.2f}",
            )
            for row in self.measurements
        ]

    def _notes(self) -> list[str]:
        notes = ["Ratios are of speeds, so more is better. Results were checked against float64."]
        software = "This is a software adapter: the CPU stands in for a GPU, so these figures say nothing about one."
        return [software, *notes] if self.device.is_software else notes

    def __repr__(self) -> str:
        # Plain ASCII, which survives any terminal and any pipe.
        rows = [[cell.replace("×", "x").replace("µ", "u") for cell in row] for row in (_HEADER, *self._cells())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([f"{self.device}: {self.device.description}", "", *lines, "", *self._notes()])

    def _repr_html_(self) -> str:
        rows = [
            (*cells[:-1], markup.bar(row.vs_copy, cells[-1]))
            for cells, row in zip(self._cells(), self.measurements, strict=True)
        ]
        table = markup.table(_HEADER, rows, numbers=range(1, 7))
        return markup.card("bench", self.device.name, self.device.description, table, *map(markup.note, self._notes()))

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        display(self.roofline())
