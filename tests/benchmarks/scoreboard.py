"""Judges each measurement of a WebGPU benchmark, and prints the figures beside their baselines and targets."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import cases
from .cases import COPY, CUBLAS, PEER, PROXY, TRANSFERS
from .timing import print_table

OURS, BARE = "linmat", "bare transfers"
TIMED = ("host", "transfer")

# NVIDIA's datasheets: TFLOP/s (float16 on tensor cores, dense) and GB/s. The first name that matches counts.
PEAKS = {
    "H200 NVL": {"float32": 60, "float16": 836, "memory": 4800},
    "H200": {"float32": 67, "float16": 990, "memory": 4800},
    "H100 NVL": {"float32": 60, "float16": 836, "memory": 3900},
    "H100 PCIe": {"float32": 51, "float16": 757, "memory": 2000},
    "H100": {"float32": 67, "float16": 990, "memory": 3350},
}
# Relative norms. One rounding to float16 leaves no room for half-precision sums, which only the others may use.
TOLERANCE = {"float32": 1e-5, "float16": 2.0**-11}
HALF_SUMS_TOLERANCE = 5e-2


class Cell(NamedTuple):
    """One contender's time for one piece of work."""

    case: cases.Case
    contender: str
    way: str = ""
    seconds: float | None = None
    error: float | None = None
    device_seconds: float | None = None
    kernel_seconds: float | None = None
    failure: str = ""


def parse_peaks(text):
    peaks = {name: float(value) for name, value in (item.split("=") for item in text.split(","))}
    if not set(peaks) <= {"float32", "float16", "memory"}:
        raise argparse.ArgumentTypeError(f"got {text!r}; write it like float32=67,float16=990,memory=3350")
    return peaks


def add_arguments(parser):
    parser.add_argument("--only", default="", metavar="PATTERN", help="the rows whose name this expression matches")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to check the benchmark and not the speed")
    parser.add_argument("--seconds", type=float, default=0.12, help="the length of one timed run")
    parser.add_argument(
        "--peak", type=parse_peaks, default={}, help="TFLOP/s and GB/s, like float32=67,float16=990,memory=3350"
    )


def nvidia_chip():
    """Browsers may keep the GPU's model to themselves."""
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def peaks_of(chip):
    return next((peaks for name, peaks in PEAKS.items() if name in chip), {})


def rate(case, seconds):
    return case.flops / seconds / 1e12 if case.kind == "product" else case.nbytes / seconds / 1e9


def duration(seconds):
    return "" if seconds is None else f"{seconds * 1e6:,.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def figure(case, seconds):
    if case.kind in TIMED:
        return duration(seconds)
    return f"{rate(case, seconds):.2f} TFLOP/s" if case.kind == "product" else f"{rate(case, seconds):,.0f} GB/s"


def judge(case, contender, outcome, peaks):
    """A contender's outcome as a cell, which has a failure and no time if the result or the rate cannot be true."""
    fields = {name: outcome[name] for name in Cell._fields if name in outcome}
    cell = Cell(case, contender, **fields)
    # The JsProxy dispatch computes no product, and counts its own dispatches.
    if contender != PROXY:
        # The bare transfers bring back the second operand, which has the shape of the result.
        expected = cases.reference(case.work._replace(kind="copy") if contender == BARE else case.work).ravel()
        # JSON carries NaN as null, which NumPy turns back.
        sample = np.array(outcome["sample"], np.float64).ravel()
        if sample.shape != expected.shape:
            return cell._replace(seconds=None, failure=f"gave {sample.size} values where {expected.size} were due")
        cell = cell._replace(error=float(np.linalg.norm(sample - expected) / np.linalg.norm(expected)))
        tolerance = HALF_SUMS_TOLERANCE if case.dtype == "float16" and contender != OURS else TOLERANCE[case.dtype]
        if not cell.error <= tolerance:
            return cell._replace(seconds=None, failure=f"wrong result: off by {cell.error:.1e}, over {tolerance:.1e}")
    peak = None if case.kind in TIMED else peaks.get(case.dtype if case.kind == "product" else "memory")
    if peak and rate(case, cell.seconds) > peak:
        return cell._replace(seconds=None, failure=f"{figure(case, cell.seconds)} is above the chip's peak, {peak:g}")
    return cell


class Scoreboard:
    def __init__(self, chosen, arguments):
        self.cases, self.arguments = chosen, arguments
        self.copy = cases.DEVICE_COPY.shrunk() if arguments.small else cases.DEVICE_COPY
        self.budget = 0.003 if arguments.small else arguments.seconds
        self.peaks = arguments.peak
        self.cells, self.facts, self.features = [], {}, []
        self.started = time.monotonic()

    def meet(self, ours, cuda):
        """Notes the GPU from linmat's description of it, and gives `cuda` back if that can be the same one."""
        if ours["software"] and not self.arguments.small:
            raise SystemExit(f"{ours['adapter']} is no GPU, so its timings would say nothing. --small runs on it.")
        nvidia = "nvidia" in ours["adapter"].lower()
        cuda = cuda if nvidia else None
        chip = ours["adapter"] + (cuda.chip if cuda else nvidia_chip() if nvidia else "")
        self.peaks, self.features = peaks_of(chip) | self.arguments.peak, ours["features"]
        self.facts |= {
            "Adapter": ours["adapter"],
            OURS: f"{ours['version']}, using {', '.join(self.features) or 'no optional feature'}",
            "CUDA baselines": cuda.description if cuda else "none, for want of PyTorch with CUDA on this GPU",
            "Peaks in TFLOP/s and GB/s": ", ".join(f"{name} {peak:g}" for name, peak in self.peaks.items())
            or "unknown, so no rate was checked against one; give --peak",
        }
        return cuda

    def record(self, case, contender, measure, way=""):
        """Calls `measure`, and keeps what comes of it, good or bad."""
        try:
            cell = judge(case, contender, {"way": way} | measure(), self.peaks)
        except Exception as error:
            cell = Cell(case, contender, way, failure=f"{type(error).__name__}: {error}")
        self.keep(cell)

    def keep(self, cell):
        self.cells.append(cell)
        result = f"FAILED: {cell.failure}" if cell.failure else figure(cell.case, cell.seconds)
        elapsed = time.monotonic() - self.started
        print(
            f"{elapsed:5.1f} s  {cell.case.name}: {cell.contender} [{cell.way}] {result}", file=sys.stderr, flush=True
        )
        # Kept up to date, so that a run which is cut short leaves its figures.
        if self.arguments.json:
            cells = [cell._asdict() | {"case": cell.case._asdict()} for cell in self.cells]
            self.arguments.json.write_text(json.dumps({"facts": self.facts, "cells": cells}, indent=1))

    def wanting(self, baseline):
        """The cases with a target against `baseline`, each piece of work once."""
        return list({case.work: case for case in self.cases if baseline in dict(case.targets)}.values())

    def record_cuda(self, cuda):
        for case in {case.work: case for case in self.cases if case.kind == "product"}.values():
            self.record(case, CUBLAS, lambda case=case: cuda.measure(case))
        if self.wanting(COPY):
            self.record(self.copy, COPY, lambda: cuda.measure(self.copy))

    def best(self, case, baseline):
        """The fastest sound cell that can stand as `baseline` for `case`, or None."""
        work, contender = self.copy.work if baseline == COPY else case.work, {TRANSFERS: BARE}.get(baseline, baseline)
        sound = [cell for cell in self.cells if cell.case.work == work and not cell.failure]
        if baseline == PEER:
            sound = [cell for cell in sound if cell.contender not in (OURS, CUBLAS)]
        else:
            sound = [cell for cell in sound if cell.contender == contender]
        return min(sound, key=lambda cell: cell.seconds, default=None)

    def comparison(self, ours, baseline, target):
        """The baseline, ratio and target columns."""
        case, theirs = ours.case, self.best(ours.case, baseline)
        wanted = f"{'≤' if case.kind in TIMED else '≥'} {target:g}" if target else ""
        if theirs is None or ours.failure:
            return f"{baseline}: not compared", "", wanted
        seconds = theirs.seconds + (ours.kernel_seconds or 0)
        ratio = ours.seconds / seconds if case.kind in TIMED else rate(case, ours.seconds) / rate(theirs.case, seconds)
        if case.subgroup_matrices and "subgroup-matrix" not in self.features:
            wanted += " (linmat has none here)" if target else ""
        if target and not self.arguments.small:
            wanted += " met" if (ratio <= target if case.kind in TIMED else ratio >= target) else " MISSED"
        name = {PEER: theirs.contender, COPY: f"{theirs.way} copy"}.get(baseline, baseline)
        return f"{name} {figure(theirs.case, seconds)}", f"{ratio:.3f}", wanted

    def rows(self, skipped):
        for ours in (cell for cell in self.cells if cell.contender == OURS):
            case = ours.case
            baselines = ({CUBLAS: None} if self.best(case, CUBLAS) else {}) | dict(case.targets)
            compared = [self.comparison(ours, *each) for each in baselines.items() if each[0] not in skipped]
            head = case.name, "FAILED" if ours.failure else figure(case, ours.seconds)
            error = "" if ours.error is None else f"{ours.error:.0e}"
            tail = ours.way, duration(ours.seconds), duration(ours.device_seconds), error
            for columns in compared or [("", "", "")]:
                yield *head, *columns, *tail
                head, tail = ("", ""), ("",) * 4

    def others(self):
        for case in {case.work: case for case in [*self.cases, self.copy]}.values():
            for cell in self.cells:
                if cell.case.work == case.work and cell.contender != OURS:
                    result = "FAILED" if cell.failure else figure(case, cell.seconds)
                    error = "" if cell.error is None else f"{cell.error:.0e}"
                    yield case.name.split(", with")[0], cell.contender, cell.way, result, duration(cell.seconds), error

    def finish(self, skipped=()):
        """Prints the report, less the `skipped` baselines, and exits: with an error if any cell failed."""
        if self.arguments.small:
            print("The shapes were shrunk, so these figures say nothing about speed.\n")
        print(*(f"- {name}: {fact}" for name, fact in self.facts.items()), "", sep="\n")
        header = "Work", OURS, "Baseline", "Ratio", "Target", "Kernel", "Wall time", "Device time", "Error"
        print_table(header, self.rows(skipped))
        print()
        print_table(("Work", "Baseline", "Way", "Figure", "Wall time", "Error"), self.others())
        failed = [cell for cell in self.cells if cell.failure]
        for cell in failed:
            print(f"\nFAILED: {cell.case.name}: {cell.contender} [{cell.way}]: {cell.failure}")
        sys.exit(f"{len(failed)} of {len(self.cells)} measurements failed" if failed else None)
