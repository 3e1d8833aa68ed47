"""Ctrl-C at every point of a call: the call ends, and all later work is right."""

import itertools
import os
import sys

import pytest

import linmat as lm
from linmat.engine import plan_cache

from .checks import assert_exact, integers, sylvester
from .targets import SELECTED

PACKAGE = os.path.dirname(lm.__file__)
# Python cannot protect the first instruction of these. A finaliser swallows the interrupt.
UNGUARDED = ("__exit__", "__del__")


def interrupted(function, at):
    """Whether `function` got as far as the `at`-th place where Python would deliver a signal, and was stopped there."""
    places = itertools.count()

    def deliver(frame, event, _):
        ours = frame.f_code.co_filename.startswith(PACKAGE)
        if event == "call" and ours and frame.f_code.co_name not in UNGUARDED and next(places) == at:
            raise KeyboardInterrupt

    usual, report = sys.gettrace(), sys.unraisablehook
    # pytest keeps an interrupt that a finaliser swallowed, and with it the arrays of every frame below.
    sys.unraisablehook = lambda _: None
    sys.settrace(deliver)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(usual)
        sys.unraisablehook = report
    return next(places) > at


@pytest.mark.parametrize("kind", ["layer", "transform", "capture"])
@pytest.mark.parametrize("device", [name for name in SELECTED if name in ("cpu", "cuda")], indirect=True)
def test_work_after_an_interrupt_is_right(device, rng, kind):
    x, w = integers(rng, 24, 128), integers(rng, 48, 128)
    resident = lm.asarray(x, device=device)
    weights = lm.Linear.from_weights(w, device=device)
    function, expected = {
        "layer": (lambda: weights(x), x @ w.T),
        "transform": (lambda: lm.fwht(resident, norm="backward").numpy(), x @ sylvester(128)),
        "capture": (lambda: lm.capture(weights, resident)(resident).numpy(), x @ w.T),
    }[kind]
    function()
    for at in itertools.count():
        plan_cache.clear()
        if not interrupted(function, at):
            break
        assert_exact(function(), expected)
    assert at > 50
