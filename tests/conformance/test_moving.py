"""Loops whose offsets, lengths and scalars move: each step is right, and few of them are planned."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import linmat as lm
from linmat.engine import plan_cache

from .attention_checks import assert_attention, rotated
from .checks import assert_exact, integers, normal, product, sylvester
from .targets import retargeted


@contextmanager
def plans_made():
    with mock.patch.object(plan_cache, "make_plan", side_effect=plan_cache.make_plan) as spy:
        yield spy


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("width", [8, 128])
def test_a_growing_cache(device, rng, width):
    keys, query = integers(rng, 200, 2, width), integers(rng, 2, 1, width)
    cache, q, rows = lm.zeros((2, 200, width), device=device), *(lm.asarray(x, device=device) for x in (query, keys))

    def step(t, scale):
        cache[:, t] = rows[t]
        weights = lm.softmax(q @ cache[:, : t + 1].mT * scale)
        return weights, weights @ cache[:, : t + 1]

    plan_cache.clear()
    with plans_made() as first:
        results = [step(t, 1 / (50 + t)) for t in range(200)]
    for t in [*range(20), *range(20, 200, 7), 199]:
        seen = keys[: t + 1].transpose(1, 0, 2)
        expected = softmax(product(query, seen.mT) / (50 + t))
        np.testing.assert_allclose(results[t][0], expected, rtol=2e-5)
        np.testing.assert_allclose(results[t][1], expected @ seen, atol=2e-5)
    assert first.call_count <= 100, "of 1,000 calls"
    # The plans of whole keys are dropped, so that only templates are left.
    plan_cache.plans.clear()
    with plans_made() as second:
        for t in range(8, 200):
            step(t, 1 / (7 + t))
    assert second.call_count == 0


def test_attention_over_a_growing_cache(device, rng):
    tokens = normal(rng, 10, 60, 64)
    qkv, cache = lm.asarray(tokens, "float32", device), lm.zeros((2, 2, 60, 64), "float32", device)

    def step(t):
        q = lm.rope_and_cache(qkv[:, t : t + 1], [t], cache)
        return lm.attention(q, cache[0], cache[1], length=t + 1), lm.attention(q, *cache[:, :, : t + 1])

    plan_cache.clear()
    results = [step(t) for t in range(20)]
    with plans_made() as later:
        results += [step(t) for t in range(20, 60)]
    assert later.call_count == 0
    q, k = np.split(rotated(tokens[:8], np.arange(60)), [6])
    for each in zip(*results, strict=True):
        assert_attention(np.concatenate([x.numpy() for x in each], axis=1), q, k, tokens[8:], causal=True)


X = np.arange(24 * 64, dtype=np.float32).reshape(24, 64) % 7 - 3
WORK = {
    "slices": (lambda a, t: a[t % 5 : t, t:] - a[: t - t % 5, :-t], None),
    "backwards": (lambda a, t: a[t::-1, ::-t] * t, None),
    "matmul": (lambda a, t: a[:t, t:] @ a[1:, t:].T, None),
    "gemm": (
        lambda a, t: lm.gemm(a[:4, :t], a[:t], a[t % 20 : t % 20 + 4], alpha=t - 9.0, beta=t % 3 / 2),
        lambda a, t: (t - 9) * a[:4, :t] @ a[:t] + t % 3 / 2 * a[t % 20 : t % 20 + 4],
    ),
    "linear": (
        lambda a, t: lm.linear(a[:t], a, a[:, t], activation="relu", residual=a[:t, t : t + 24]),
        lambda a, t: np.maximum(a[:t] @ a.T + a[:, t], 0) + a[:t, t : t + 24],
    ),
    "fwht": (
        lambda a, t: lm.fwht(a[:t, t : t + 16], scale=t / 4),
        lambda a, t: a[:t, t : t + 16] @ sylvester(16) * t / 4,
    ),
    "fwht of new lengths": (
        lambda a, t: lm.fwht(a[:t, : 1 << t % 6], norm="backward"),
        lambda a, t: a[:t, : 1 << t % 6] @ sylvester(1 << t % 6),
    ),
    "sum": (lambda a, t: lm.sum(a[:t, t:], axis=t % 2), lambda a, t: a[:t, t:].sum(t % 2)),
    "argmax": (lambda a, t: lm.argmax(a[t % 3 : t, t:]), lambda a, t: a[t % 3 : t, t:].argmax()),
    "cumulative_sum": (lambda a, t: lm.cumulative_sum(a[:t, t:], axis=1), lambda a, t: a[:t, t:].cumsum(1)),
    "top_k": (lambda a, t: lm.top_k(a[:t, t:], t)[1], lambda a, t: np.argsort(-a[:t, t:], kind="stable")[:, :t]),
    "take": (lambda a, t: lm.take(a[:t, t:], list(range(t))[::-1]), lambda a, t: a[:t, t:][::-1]),
}


@pytest.mark.parametrize("name", WORK)
@pytest.mark.parametrize("on_host", [False, True], ids=["Array", "NumPy"])
def test_each_step_is_right(device, name, on_host):
    work, reference = WORK[name]
    a = X if on_host else lm.asarray(X, device=device)
    lm.set_default_device(device)
    try:
        for t in [*range(9, 24), *range(23, 0, -4)]:
            assert_exact(work(a, t), (reference or work)(X.astype(np.float64), t))
    finally:
        lm.set_default_device(None)


GROWING = {
    "max": (lambda a: lm.max(a, axis=0), lambda x: x.max(0)),
    "argmin": (lambda a: lm.argmin(a, axis=1), lambda x: x.argmin(1)),
    "var": (lambda a: lm.var(a, axis=1), lambda x: x.var(1)),
    "cumulative_sum": (lambda a: lm.cumulative_sum(a, axis=1), lambda x: x.cumsum(1)),
    "top_k": (lambda a: lm.top_k(a, 5)[1], lambda x: np.argsort(-x, kind="stable")[:, :5]),
}


@pytest.mark.parametrize("name", GROWING)
def test_reductions_of_a_growing_row(device, rng, name):
    (work, reference), x = GROWING[name], integers(rng, 2, 4800)
    a = lm.asarray(x, device=device)
    plan_cache.clear()
    with plans_made() as spy:
        results = {t: work(a[:, :t]) for t in range(4400, 4500)}
    assert spy.call_count <= 10
    for t in range(4400, 4500, 11):
        np.testing.assert_allclose(results[t], reference(x[:, :t].astype(np.float64)), rtol=1e-6)


def test_scalars_of_every_sort_move(device):
    x = lm.asarray([1, -2], "float32", device)
    for number in [0.5, 1.5, 2.5, 3.5, 0.0, -0.0, np.inf, 1e300, np.nan, 4.5, 2, 3, 4, 5, 10**400, 0, -7, True]:
        with np.errstate(all="ignore"):
            expected = np.float32([1, -2]) * np.float32(np.inf if number == 10**400 else number)
        result = (x * number).numpy()
        np.testing.assert_array_equal(result, expected)
        assert np.isnan(expected).any() or (np.signbit(result) == np.signbit(expected)).all()


def test_what_is_refused_stays_refused(device):
    a, counts = lm.asarray(X, device=device), lm.zeros(2, "int32", device)
    for t in range(2, 9):
        a[:, :t] @ a[:t], a[:t] + a[1 : t + 1], counts + t
    for error, work in [
        (lm.ShapeError, lambda: a[:, :9] @ a[:10]),
        (lm.ShapeError, lambda: a[:9] + a[1:11]),
        (lm.ArgumentError, lambda: counts + 2**31),
    ]:
        with pytest.raises(error):
            work()


def test_a_view_moves_through_a_buffer_past_the_binding_limit(shader_gpu, rng):
    x = integers(rng, 300, 100)
    a = lm.asarray(x, device=shader_gpu)
    with retargeted(shader_gpu, binding_bytes=1 << 15):
        for t in range(0, 290, 3):
            assert_exact(a[t : t + 10] + a[: t + 1][-1], x[t : t + 10] + x[t])


def test_more_parameters_than_their_buffer_holds(shader_gpu):
    """A replay's must be put back after the buffer has started over."""
    total = lm.zeros(1, device=shader_gpu)
    double = lm.capture(lambda x: x * 1 * 1 * 1 * 1 * 2, total)
    assert double(total + 1).item() == 2
    for t in range(4500):
        total += t
    assert double(total).item() == 4500 * 4499


@pytest.mark.parametrize(("dtype", "activation_bits"), [("float16", None), ("float32", 8)])
def test_a_quantised_layer_of_any_number_of_rows(device, rng, dtype, activation_bits):
    x, weight = integers(rng, 30, 64), integers(rng, 24, 64, high=7)
    x[:, 0], weight[:, 0] = 127, 7
    layer = lm.QuantizedLinear.from_weights(weight, activation_bits=activation_bits, device=device)
    rows = lm.asarray(x, dtype, device)
    plan_cache.clear()
    with plans_made() as made:
        results = {t: layer(rows[:t]) for t in range(17, 31)}
    for t, result in results.items():
        assert_exact(result, product(x[:t], weight.T))
    assert made.call_count <= 4
