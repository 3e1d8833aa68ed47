"""Run the conformance suite inside a notebook's kernel, and show a summary that grows as it goes."""

import contextlib
import contextvars
import io
import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
from IPython.display import DisplayHandle

TARGETS = ("cpu", "webgpu", "webgpu-default-limits")
NO_TARGET = "(no device)"
FAILURES_SHOWN = 10
FAILURES_LISTED = 40


@dataclass(repr=False)
class Report:
    """What a run found. `failures` maps each failed test to its traceback, and `log` is pytest's own output."""

    total: int = 0
    counts: dict[str, Counter[str]] = field(default_factory=dict)
    skips: Counter[tuple[str, str]] = field(default_factory=Counter)
    failures: dict[str, str] = field(default_factory=dict)
    exit_code: int | None = None
    log: str = ""
    options: tuple[str, ...] = ()

    def summary(self) -> str:
        """Plain text for a bug report: the counts, and the first line of each failure's reason."""
        lines = [f"Conformance suite{' with ' * bool(self.options)}{shlex.join(self.options)}: {self._verdict()}"]
        for name, n in self.counts.items():
            lines.append(f"  {name}: {n['passed']} passed, {n['failed']} failed, {n['skipped']} skipped")
        lines += [f"  Skipped on {target} ({n}): {reason}" for (target, reason), n in self.skips.items()]
        for test, traceback in list(self.failures.items())[:FAILURES_LISTED]:
            reason = next((line[1:].strip() for line in traceback.splitlines() if line.startswith("E ")), "")
            lines.append(f"  FAILED {test}: {reason or traceback.strip()[-200:]}")
        if len(self.failures) > FAILURES_LISTED:
            lines.append(f"  and {len(self.failures) - FAILURES_LISTED} more failures")
        return "\n".join(lines)

    def _repr_markdown_(self) -> str:
        lines = [f"**{self._verdict()}**", "", "| Target | Passed | Failed | Skipped |", "|:--|--:|--:|--:|"]
        lines += [f"| {name} | {n['passed']} | {n['failed']} | {n['skipped']} |" for name, n in self.counts.items()]
        lines += ["", *(f"- Skipped on {target} ({n}): {reason}" for (target, reason), n in self.skips.items())]
        for test, traceback in list(self.failures.items())[:FAILURES_SHOWN]:
            lines += ["", f"Failed: `{test}`", "````", traceback, "````"]
        if len(self.failures) > FAILURES_SHOWN:
            lines += ["", f"The report's `failures` holds {len(self.failures) - FAILURES_SHOWN} more."]
        if self.exit_code and not self.failures:
            lines += ["", "````", self.log.strip(), "````"]
        return "\n".join(lines)

    __repr__ = _repr_markdown_

    def _verdict(self) -> str:
        n = sum(self.counts.values(), Counter[str]())
        if self.exit_code is None:
            return f"Running: {n.total()} of {self.total} done"
        if self.failures:
            return f"✗ {len(self.failures)} failed, {n['passed']} passed."
        if self.exit_code:
            return "✗ The suite did not run to its end."
        unchecked = [name for name, count in self.counts.items() if not count["passed"]]
        if unchecked:
            return f"{n['passed']} passed and none failed, but nothing ran on {' or '.join(unchecked)}."
        return f"✓ {n['passed']} passed and none failed."


class _Recorder:
    """A pytest plugin that fills in a report and keeps it on show."""

    def __init__(self) -> None:
        self.report = Report()
        self._view = DisplayHandle()
        self._view.display(self.report)
        self.interrupted = False
        self._shown_at = 0.0
        self._targets: dict[str, str] = {}
        self._outcome = "passed"

    def show(self) -> None:
        self._view.update(self.report)
        self._shown_at = time.monotonic()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.report.failures[report.nodeid] = report.longreprtext

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._targets = {item.nodeid: _target(item) for item in session.items}
        self.report.total = len(session.items)
        self.report.counts = {name: Counter() for name in (*TARGETS, NO_TARGET) if name in self._targets.values()}

    def pytest_runtest_logstart(self) -> None:
        if self.interrupted:
            pytest.exit("interrupted")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        target = self._targets[report.nodeid]
        if report.failed:
            self._outcome = "failed"
            self.report.failures.setdefault(report.nodeid, report.longreprtext)
        elif report.skipped:
            self._outcome = "skipped"
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self.report.skips[target, reason.removeprefix("Skipped: ")] += 1
        if report.when == "teardown":
            self.report.counts[target][self._outcome] += 1
            self._outcome = "passed"
            if time.monotonic() > self._shown_at + 1:
                self.show()


def run(*options: str, targets: Sequence[str] = TARGETS) -> Report:
    """Run the suite on `targets`. `options` go to pytest."""
    if not targets or not set(targets) <= set(TARGETS):
        raise ValueError(f"targets must be a list out of {', '.join(TARGETS)}; got {targets!r}.")
    folder = _suite_folder()
    # pytest would reuse the modules of an earlier run, and with them that run's choice of targets.
    for name, module in list(sys.modules.items()):
        if "conformance" in name and str(getattr(module, "__file__", "")).startswith(str(folder)):
            del sys.modules[name]

    recorder = _Recorder()
    recorder.report.options = options
    log = io.StringIO()
    arguments = [str(folder), f"--rootdir={folder}", "-p", "no:cacheprovider", "--capture=sys", "--tb=short", "-q"]
    with (
        mock.patch.dict(os.environ, LINMAT_TEST_DEVICES=",".join(targets)),
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        exit_code = _run_pytest([*arguments, "--color=no", *options], recorder)
    recorder.report.exit_code = exit_code
    recorder.report.log = log.getvalue()
    recorder.show()
    return recorder.report


def _run_pytest(arguments: list[str], recorder: _Recorder) -> int:
    def main() -> int:
        return int(pytest.main(arguments, plugins=[recorder]))

    if sys.platform == "emscripten":
        return main()
    # Some tests call asyncio.run, which refuses to share a thread with a native kernel's event loop.
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(contextvars.copy_context().run, main)
        try:
            return future.result()
        except KeyboardInterrupt:
            recorder.interrupted = True
            return future.result()


def _suite_folder() -> Path:
    # The site packs the suite into this package, off the notebook drive, where a visitor's old copy would hide it.
    here = Path(__file__).resolve().parent
    packed = here / "conformance"
    return packed if packed.exists() else here.parents[2] / "tests" / "conformance"


def _target(item: pytest.Item) -> str:
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = ("cpu" if value.startswith("cpu-") else value for value in values if isinstance(value, str))
    return next((name for name in names if name in TARGETS), NO_TARGET)
