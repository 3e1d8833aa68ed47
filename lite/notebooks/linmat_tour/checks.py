"""A quick check of one device, which also works in browsers that cannot block, and the text for a bug report."""

import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import linmat as lm
from linmat.display.markup import card, table, tag


@dataclass(frozen=True, repr=False)
class QuickCheck:
    device: lm.Device
    outcomes: dict[str, tuple[bool, str]]
    """Whether each operation passed, and its error."""

    @property
    def failed(self) -> list[str]:
        return [name for name, (passed, _) in self.outcomes.items() if not passed]

    def __repr__(self) -> str:
        lines = [
            f"Quick check on {self.device}: {len(self.outcomes) - len(self.failed)} of {len(self.outcomes)} passed"
        ]
        return "\n".join([*lines, *(f"  FAILED {name}: {self.outcomes[name][1]}" for name in self.failed)])

    def _repr_html_(self) -> str:
        marks = {True: tag("span", "✓", style="color:#1fa37a"), False: tag("strong", "✗ failed", style="color:#e5484d")}
        rows = [(name, detail, marks[passed]) for name, (passed, detail) in self.outcomes.items()]
        facts = f"{len(rows) - len(self.failed)} of {len(rows)} passed on {self.device}"
        return card("check", "Quick check", facts, table(("Operation", "Relative error", ""), rows))


async def quick_check(device: lm.Device) -> QuickCheck:
    """Compare one call of each main kernel with NumPy in float64. The data is exact in float16 too."""
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(np.float16).astype(np.float64) for shape in ((37, 128), (70, 128)))
    signs = (-1.0) ** np.bitwise_count(np.arange(128)[:, None] & np.arange(128))
    codes = np.hstack([np.full((70, 1), 7.0), np.rint(w[:, 1:]).clip(-7, 7)])

    def put(values: Any, dtype: str = "float32") -> lm.Array:
        return lm.asarray(values, dtype, device)

    def packed() -> Any:
        return lm.QuantizedLinear.from_weights(codes, bits=4, group_size=None, device=device)(put(x))

    cases: dict[str, tuple[Callable[[], lm.Array], Any]] = {
        "linear": (lambda: lm.linear(put(x), put(w)), x @ w.T),
        "linear, one row": (lambda: lm.linear(put(x[:1]), put(w)), x[:1] @ w.T),
        "linear, float16": (
            lambda: lm.linear(put(x[:1], "float16"), put(w, "float16"), out_dtype="float32"),
            x[:1] @ w.T,
        ),
        "linear, 4-bit weights": (packed, x @ codes.T),
        "fwht": (lambda: lm.fwht(put(x), norm="backward"), x @ signs),
        "softmax": (lambda: lm.softmax(put(x)), np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    }
    outcomes = {}
    for name, (run, expected) in cases.items():
        try:
            error = np.linalg.norm(await run().numpy_async() - expected) / np.linalg.norm(expected)
            outcomes[name] = bool(error < 1e-5), f"{error:.1e}"
        except lm.LinmatError as problem:
            outcomes[name] = False, f"{type(problem).__name__}: {problem}"
    return QuickCheck(device, outcomes)


def bug_report(*findings: object) -> str:
    """The versions, the browser and the devices, and then each of `findings`, as a Markdown code block."""
    lines = [f"linmat {lm.__version__}, NumPy {np.__version__}, Python {platform.python_version()}"]
    if sys.platform == "emscripten":
        import js
        from pyodide.ffi import can_run_sync

        lines += [js.navigator.userAgent, f"JSPI: {can_run_sync()}. Cross-origin isolated: {js.crossOriginIsolated}"]
    else:
        lines.append(platform.platform())
    lines += [f"{device}: {device.description}{' (software)' * device.is_software}" for device in lm.devices()]
    return "\n".join(["````text", *lines, *(f"\n{finding}" for finding in findings), "````"])
