"""Every operation on random shapes, strides, dtypes and options, against NumPy in float64."""

import math
import operator

import numpy as np

import linmat as lm

from .cases import assert_close, each_target, for_random_cases
from .checks import ACTIVATIONS, product, rounded, walsh

pytestmark = each_target

ROUNDOFF = 2.0**-24
UNLESS_EMPTY = {name: lambda x, f=f: f(x) if x.size else x for name, f in ACTIVATIONS.items()}


def product_sizes(case):
    batch = case.batch()
    most = 65 if math.prod(batch) > 2 else 512
    return batch, case.size(min(most, 129)), case.size(), case.size(most)


def test_matmul_and_gemm(device):
    def check(case):
        batch, m, k, n = product_sizes(case)
        options = case.options(trans_a=(False, True), trans_b=(False, True), precision=("full", "fast"))
        left = case.pick([(*case.shrunk(batch), m, k)] * 4 + [(k,)])
        right = case.pick([(*case.shrunk(batch), k, n)] * 4 + [(k,)])
        stored = []
        for name, shape in (("a", left), ("b", right)):
            flip = options[f"trans_{name}"] and len(shape) > 1
            x = case.operand(name, (*shape[:-2], *shape[:-3:-1]) if flip else shape)
            stored.append((x.given, x.values.mT if flip else x.values))
        (a, a_values), (b, b_values) = stored
        expected = product(a_values, b_values)
        if options["trans_a"] or options["trans_b"] or case.maybe():
            c, c_values = case.optional("c", case.shrunk(expected.shape))
            options |= case.options(alpha=(1, 0.5, -2, 0), beta=(None, 0) if c is None else (None, 0, 1, -0.5))
            beta = c is not None if options["beta"] is None else options["beta"]
            expected = options["alpha"] * expected + (beta * c_values if beta else 0)
            function, operands = lm.gemm, (a, b, c)
        else:
            function, operands, options = lm.matmul, (a, b), {"precision": options["precision"]}
        result = case.result_of(lambda **out: function(*operands, device=device, **options, **out), expected.shape)
        assert_close(result, expected)

    for_random_cases(device, check, 100, software=2)


def with_epilogue(case, sums, bias, activation):
    """Draws a residual. Returns it, the expected result, and the slack that the activation needs."""
    residual, added = case.optional("residual", case.shrunk(sums.shape))
    before = sums + (0 if bias is None else bias)
    expected = UNLESS_EMPTY[activation](before) + (0 if added is None else added)
    return residual, expected, 0 if activation in (None, "relu") else 16 * ROUNDOFF * (np.abs(before) + 4)


def test_linear(device):
    def check(case):
        batch, m, k, n = product_sizes(case)
        x, weight = case.operand("x", case.pick([(*batch, m, k)] * 4 + [(k,)])), case.operand("weight", (n, k))
        bias, bias_values = case.optional("bias", (n,))
        options = case.options(activation=list(ACTIVATIONS))
        sums = product(x.values, weight.values.T)
        residual, expected, slack = with_epilogue(case, sums, bias_values, options["activation"])

        def run(**out):
            return lm.linear(x.given, weight.given, bias, residual=residual, device=device, **options, **out)

        assert_close(case.result_of(run, expected.shape), expected, slack)

    for_random_cases(device, check, 100, software=2)


def test_layers(device):
    def check(case):
        batch, m, _, n = product_sizes(case)
        n, kind = max(n, 1), case.pick(("Linear", "QuantizedLinear", "QuantizedLinear"))
        options = case.options(activation=list(ACTIVATIONS))
        bias = case.rng.integers(-3, 4, n) if case.maybe() else None
        if kind == "Linear":
            k, dtype = max(case.size(), 1), case.dtype()
            weight = case.rng.integers(-3, 4, (n, k))
            layer = lm.Linear.from_weights(weight, bias, dtype=dtype, device=device, **options)
            x = case.operand("x", (*batch, m, k))
        else:
            options |= case.options(bits=(4, 8), group_size=(32, 64, 128, None), activation_bits=(None, 4, 8))
            group = options["group_size"] or max(case.size(), 1)
            k = group * (case.pick((1, 2, 3, 5)) if options["group_size"] else 1)
            # With the largest code in every group, rounding changes nothing.
            weight, values = case.rng.integers(-7, 8, (n, k)), case.rng.integers(-3, 4, (*batch, m, k))
            weight[:, ::group] = 2 ** (options["bits"] - 1) - 1
            values[..., ::group] = 2 ** ((options["activation_bits"] or 2) - 1) - 1
            layer = lm.QuantizedLinear.from_weights(weight, bias, device=device, **options)
            x = case.operand("x", values.shape, values if options["activation_bits"] else None)
            if options["activation_bits"] and (x.values[..., ::group] != values[..., ::group]).any():
                return
        case.story.append(repr(layer))
        residual, expected, slack = with_epilogue(case, product(x.values, weight.T), bias, options["activation"])
        voters = (
            [x]
            if kind == "QuantizedLinear"
            else [*case.operands, x._replace(given=lm.zeros(0, device="cpu"), dtype=dtype)]
        )
        resident = isinstance(x.given, lm.Array)
        asked = case.promoted(voters) if resident and kind == "Linear" else "float32"
        result = layer(x.given, residual=residual, out_dtype=None if resident and kind == "Linear" else asked)
        assert (type(result), result.dtype) == (type(x.given), asked)
        assert_close(result, expected, slack)

    for_random_cases(device, check, 80, software=2)


def test_fwht_and_ifwht(device):
    def check(case):
        base = case.pick((1, 1, 1, 12, 20, 36))
        n = base << case.pick(range(10 if base == 1 else 6))
        length = n * case.pick((1, 1, 2, 3))
        others = (*case.batch(2), case.size(33))[case.pick((0, 0, 1)) :]
        axis = case.pick([len(others), *range(len(others) + 1)])
        x = case.operand("x", (*others[:axis], length, *others[axis:]))
        options = case.options(
            axis=(axis, axis - x.values.ndim),
            norm=("backward", "ortho", "forward"),
            scale=(None, None, -0.5),
            order=("natural", "natural", "sequency", "dyadic") if base == 1 else ("natural",),
            block=(n,) if length > n else (None, n),
        )
        inverse, dtype, signs = case.maybe(), case.promoted(), None
        flips = np.ones(length)
        if case.maybe():
            signs, flips = case.operand("signs", (length,), case.rng.choice([-1, 1], length))[:2]
        case.story.append(f"{inverse=}")
        matrix = walsh(n, options["order"]) if base == 1 else lm.hadamard(n, "float64")
        factor = options["scale"] or {"backward": 1, "ortho": n**-0.5, "forward": 1 / n}[options["norm"]]
        rows = np.moveaxis(x.values, axis, -1)
        if inverse:
            expected = product(rows.reshape(-1, n), matrix).reshape(rows.shape) * flips / (n * factor)
        else:
            expected = product((rows * flips).reshape(-1, n), matrix.T).reshape(rows.shape) * factor
        expected = np.moveaxis(expected, -1, axis)

        def run(**out):
            return (lm.ifwht if inverse else lm.fwht)(x.given, signs=signs, device=device, **options, **out)

        # With a base, the factor may be applied between the two steps.
        slack = 4 * ROUNDOFF * (np.abs(expected) if base == 1 else 3 * n * abs(1 / (n * factor) if inverse else factor))
        assert_close(case.result_of(run, expected.shape, dtype), expected, slack)

    for_random_cases(device, check, 100, software=3)


def test_softmax_and_norms(device):
    def check(case):
        others, n = (*case.batch(2), case.size(17))[case.pick((0, 0, 1)) :], max(case.size(), 1)
        axis = case.pick([len(others), *range(len(others) + 1)])
        x = case.operand("x", (*others[:axis], n, *others[axis:]))
        rows, name = np.moveaxis(x.values, axis, -1), case.pick(("softmax", "layer_norm", "rms_norm"))
        case.story.append(f"{name} along {axis}")
        options = {}
        if name == "softmax":
            powers = np.exp(rows - np.maximum(rows.max(-1, keepdims=True), -9))
            expected = powers / np.maximum(powers.sum(-1, keepdims=True), 1)
        else:
            options = case.options(eps=(1e-5, 1.0))
            centred = rows - rows.mean(-1, keepdims=True) if name == "layer_norm" else rows
            expected = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + options["eps"])
            expected[~np.isfinite(rows).all(-1)] = np.nan
            for role, apply in (("weight", np.multiply), ("bias", np.add))[: 1 + (name == "layer_norm")]:
                if case.maybe():
                    options[role], values = case.operand(role, (n,), case.rng.integers(-3, 4, n))[:2]
                    expected = apply(expected, values)
        expected = np.moveaxis(expected, -1, axis)

        def run(**out):
            return getattr(lm, name)(x.given, axis=axis, device=device, **options, **out)

        slack = 32 * ROUNDOFF * (np.abs(expected) + (0 if name == "softmax" else 8))
        assert_close(case.result_of(run, expected.shape), expected, slack)

    for_random_cases(device, check, 60, software=2)


def test_take(device):
    def check(case):
        rows = max(case.size(), 1)
        table = case.operand("table", (rows, *case.batch(2), case.size(65))[: case.pick((9, 9, 1))])
        ids = case.rng.integers(0, rows, case.batch())
        given = ids
        if isinstance(table.given, lm.Array) and case.maybe():
            given, ids = lm.asarray(ids, "int32", device).T, ids.T
            if ids.ndim and case.maybe():
                given, ids = given[::-1], ids[::-1]
        expected = table.values[ids]
        result = case.result_of(lambda **out: lm.take(table.given, given, device=device, **out), expected.shape)
        assert_close(result, expected)

    for_random_cases(device, check, 50, software=2)


def test_arithmetic_and_casts(device):
    def check(case):
        shape = (*case.batch(), case.size(33), case.size(65))[case.pick((0, 0, 1, 2)) :]
        x = case.operand("x", case.shrunk(shape))
        left = x.given if isinstance(x.given, lm.Array) else lm.asarray(x.given, device=device)
        case.operands[0] = x._replace(given=left)
        name = case.pick(("add", "sub", "mul", "truediv", "neg", "astype"))
        case.story.append(name)
        dtype, slack = x.dtype, 0
        if name == "neg":
            result, expected = -left, -x.values
        elif name == "astype":
            dtype = case.dtype()
            result, expected = left.astype(dtype), x.values
        else:
            right, values = (2.5, 2.5) if case.pick((False, False, True)) else case.operand("y", case.shrunk(shape))[:2]
            order, function, dtype = case.pick((1, -1)), getattr(operator, name), case.promoted()
            if name == "truediv" and device.kind not in ("cpu", "cuda") and not np.all((x.values, values)[order > 0]):
                function = operator.mul
            result, expected = function(*(left, right)[::order]), function(*(x.values, values)[::order])
            slack = 6 * ROUNDOFF * np.abs(expected) if name == "truediv" else 0
        assert result.dtype == dtype
        assert_close(result, expected, slack)

    for_random_cases(device, check, 80, software=3)


def test_views_and_assignment(device):
    def key_for(case, shape):
        def part(n):
            ends = (None, 0, 1, -1, -2, n, n + 5)
            whole = slice(case.pick(ends), case.pick(ends), case.pick((None, 2, -1, -3)))
            return case.pick([slice(None), slice(None, None, -1), whole, *((0, -1) if n else ())])

        key = [part(n) for n in shape]
        key.insert(case.pick(range(len(key) + 1)), case.pick((..., None)))
        return (*key, ...) if None in key else tuple(key)

    def check(case):
        dtype, shape = case.dtype(), tuple(case.pick((4, 1, 2, 3, 6)) for _ in range(case.pick((2, 1, 3, 4))))
        model = np.arange(math.prod(shape), dtype=np.float64).reshape(shape) % 251
        whole = lm.asarray(model, dtype, device)
        part, values = whole, model
        for _ in range(case.pick((1, 2, 3))):
            order = [int(axis) for axis in case.rng.permutation(values.ndim)]
            key = key_for(case, [values.shape[axis] for axis in order])
            case.story.append(f"transpose({order})[{key}]")
            part, values = part.transpose(order)[key], values.transpose(order)[key]
        flat = (values.size // 2, 2) if values.size % 2 == 0 and case.maybe() else (values.size,)
        assert_close(part.reshape(flat), values.reshape(flat))
        if values.ndim and case.maybe():
            part[...], values[...] = part[::-1], values[::-1].copy()
        else:
            source = case.operand("source", case.shrunk(values.shape))
            part[...], values[...] = source.given, rounded(source.values, dtype)
        assert_close(whole, model)

    for_random_cases(device, check, 60, software=2)
