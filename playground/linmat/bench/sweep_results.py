"""What a sweep found, as values, JSON and tables."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.version import VERSION
from ..display import markup
from .drawing import DTYPES, Case
from .results import SOFTWARE_NOTE, as_text

_WORST = 10


@dataclass(frozen=True)
class Shot:
    """One drawn case. Both ratios are of speeds, so more is better."""

    case: Case
    seconds: float
    floor_seconds: float
    """The time that the device's own copy and square product would need for the same bytes and arithmetic."""
    error: float
    """The relative error of sampled results, against float64."""
    pytorch_seconds: float | None = None

    @property
    def vs_floor(self) -> float:
        return self.floor_seconds / self.seconds

    @property
    def vs_pytorch(self) -> float | None:
        return None if self.pytorch_seconds is None else self.pytorch_seconds / self.seconds


def _ratios(shots: Sequence[Shot], baseline: str) -> list[float]:
    return [ratio for shot in shots if (ratio := getattr(shot, baseline)) is not None]


@dataclass(frozen=True, repr=False)
class Sweep:
    """Prints as tables: the geometric mean and the least ratio for each kind of work, and the ten worst cases."""

    device: dict[str, Any]
    """Its `name`, `kind`, `description` and `is_software`."""
    seed: int
    shots: tuple[Shot, ...]
    pytorch: str | None = None
    """The version, if it was timed."""

    def to_dict(self) -> dict[str, Any]:
        """What `linmat bench --sweep --json` prints."""
        fields = ("seconds", "floor_seconds", "pytorch_seconds", "vs_floor", "vs_pytorch", "error")
        shots = [
            {"label": shot.case.label, **shot.case._asdict(), **{name: getattr(shot, name) for name in fields}}
            for shot in self.shots
        ]
        means = {name: statistics.geometric_mean(_ratios(self.shots, name)) for name in self._baselines()}
        facts = {"linmat": VERSION, "device": self.device, "seed": self.seed, "pytorch": self.pytorch}
        return {**facts, "geometric_mean": means, "shots": shots}

    def _baselines(self) -> dict[str, str]:
        return {"vs_floor": "floor", **({"vs_pytorch": "PyTorch"} if self.pytorch else {})}

    def _summary(self) -> list[list[str]]:
        groups = dict.fromkeys(shot.case.group for shot in self.shots)
        kinds: dict[str, list[Shot]] = {f"{group}, {dtype}": [] for group in groups for dtype in DTYPES}
        for shot in self.shots:
            kinds[f"{shot.case.group}, {shot.case.dtype}"].append(shot)
        rows = [["Work", "Shapes", *(cell for name in self._baselines().values() for cell in (f"vs {name}", "least"))]]
        for kind, shots in {**kinds, "all": list(self.shots)}.items():
            if shots:
                rows.append([kind, str(len(shots))])
                for ratios in (_ratios(shots, baseline) for baseline in self._baselines()):
                    rows[-1] += (
                        [f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"] if ratios else ["", ""]
                    )
        return rows

    def _tables(self) -> Iterator[list[list[str]]]:
        yield self._summary()
        for baseline, name in self._baselines().items():
            timed = [shot for shot in self.shots if getattr(shot, baseline) is not None]
            rows = [[f"Worst against {'the ' * (name == 'floor')}{name}", "dtype", "Time", f"vs {name}"]]
            for shot in sorted(timed, key=lambda shot: getattr(shot, baseline))[:_WORST]:
                ratio = f"{getattr(shot, baseline):.2f}"
                rows.append([shot.case.label, shot.case.dtype, markup.duration(shot.seconds), ratio])
            yield rows

    def _notes(self) -> list[str]:
        return [
            *[SOFTWARE_NOTE] * self.device["is_software"],
            f"Seed {self.seed}. Ratios are of speeds, and their means geometric. Results were checked against float64.",
            "The floor is the time of this device's own copy or square product, for the same bytes or arithmetic.",
        ]

    def __repr__(self) -> str:
        title = f"{self.device['name']}: {self.device['description']}"
        return "\n\n".join([title, *map(as_text, self._tables()), "\n".join(self._notes())])

    def _repr_html_(self) -> str:
        tables = [markup.table(header, rows, numbers=range(1, len(header))) for header, *rows in self._tables()]
        notes = map(markup.note, self._notes())
        return markup.card("sweep", self.device["name"], self.device["description"], *tables, *notes)
