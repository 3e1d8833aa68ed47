"""`linmat.torch`'s functions: values, gradients, and tracing."""

import numpy as np
import pytest

import linmat as lm

from .pytorch import on_each_device, random, torch

pytestmark = on_each_device
F = torch.nn.functional
close = torch.testing.assert_close

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
}
TRANSFORMS = [
    ((3, 8), {}),
    ((2, 24), {"norm": "backward", "signs": [1, -1, -1] * 8}),  # This H is not symmetric.
    ((8, 2), {"axis": 0, "norm": "forward", "order": "sequency", "signs": [1, 1, -1, 1, -1, -1, -1, 1]}),
    ((12,), {"block": 4, "scale": -0.3, "order": "dyadic"}),
    ((2, 8), {"base": [[1, 1], [-1, 1]], "scale": 2.0}),
]


@pytest.mark.parametrize("name", ["fwht", "ifwht"])
@pytest.mark.parametrize(("shape", "options"), TRANSFORMS)
def test_transform_and_its_first_two_derivatives(place, name, shape, options):
    def function(x):
        return getattr(lm.torch, name)(x, **options)

    x = random(*shape, place=place, grad=True)
    close(function(x), torch.tensor(getattr(lm, name)(x.detach().cpu().numpy(), **options, device="cpu"), device=place))
    assert torch.autograd.gradcheck(function, x)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_signs_as_a_tensor_and_a_scale_of_zero(place):
    x, signs = random(4, place=place, grad=True), torch.tensor([1, -1, -1, 1], device=place)
    close(lm.torch.fwht(x, signs=signs), lm.torch.fwht(x * signs))
    assert torch.autograd.grad(lm.torch.fwht(x, scale=0).sum(), x)[0].tolist() == [0] * 4


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("batch", "residual"), [((2, 3), (3, 1)), ((), (4,))])
def test_linear_and_its_first_two_derivatives(place, activation, batch, residual):
    def function(x, weight, bias, residual):
        return lm.torch.linear(x, weight, bias, activation=activation, residual=residual)

    given = [random(*shape, place=place, grad=True) for shape in ((*batch, 5), (4, 5), (4,), residual)]
    close(function(*given), ACTIVATIONS[activation](F.linear(*given[:3])) + given[3])
    assert torch.autograd.gradcheck(function, given)
    assert torch.autograd.gradgradcheck(function, given, fast_mode=True)


@pytest.mark.parametrize("trained", range(3))
@pytest.mark.parametrize(("rows", "inputs"), [(6, 5), (0, 5), (6, 0)])
def test_linear_with_one_trained_operand(place, trained, rows, inputs):
    shapes = (inputs, rows), (4, inputs), (4,)
    x, weight, bias = given = [random(*shape, place=place, grad=i == trained) for i, shape in enumerate(shapes)]
    ours, theirs = (
        torch.autograd.grad(f(x.T, weight, bias).sum(), given[trained]) for f in (lm.torch.linear, F.linear)
    )
    close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_dtypes_keep_theirs_in_results_and_gradients(place, dtype):
    narrow = [random(*shape, place=place, dtype=dtype, grad=True) for shape in ((5, 32), (16, 32))]
    wide = [tensor.detach().double().requires_grad_() for tensor in narrow]
    ours = lm.torch.fwht(lm.torch.linear(*narrow, activation="silu"))
    theirs = F.silu(F.linear(*wide)) @ torch.tensor(lm.hadamard(16, "float64"), device=place) / 4
    grad = random(5, 16, place=place, dtype=dtype)
    results = zip(
        (ours, *torch.autograd.grad(ours, narrow, grad)),
        (theirs, *torch.autograd.grad(theirs, wide, grad.double())),
        strict=True,
    )
    for found, exact in results:
        assert found.dtype == dtype
        assert (found - exact).norm() <= 4 * torch.finfo(dtype).eps * exact.norm()


def test_mixed_dtypes_promote_and_autocast_narrows(place):
    x = random(3, 8, place=place, dtype=torch.bfloat16, grad=True)
    weight = random(4, 8, place=place, dtype=torch.float32, grad=True)
    close(lm.torch.linear(x, weight), F.linear(x.float(), weight))
    with torch.autocast(place, torch.bfloat16):
        y = lm.torch.linear(x, weight)
    close(y, F.linear(x.float(), weight.bfloat16().float()).bfloat16())
    y.sum().backward()
    assert (x.grad.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("width", [1, 2, 7, 12, 64, 137, 768])
def test_hadamard_transform_is_the_corner_of_sylvesters_matrix(place, width):
    # Padding with zeros and cutting back leaves the top left corner, whose entries are (-1)^popcount(i & j).
    index = np.arange(width)
    corner = torch.tensor((-1.0) ** np.bitwise_count(index[:, None] & index), device=place)
    x = (4 * random(2, 3, width, place=place, dtype=torch.float32)).round().requires_grad_()
    y = lm.torch.hadamard_transform(x, 0.25)
    assert y.is_contiguous()
    assert y.equal((x.double() @ corner / 4).float())
    assert lm.torch.hadamard_transform(x).equal(4 * y)
    assert torch.autograd.grad(y, x, x)[0].equal(y)
    assert lm.torch.hadamard_transform(x[:0]).shape == (0, 3, width)


def test_pytorchs_own_checks_of_custom_operators(place):
    x, weight, bias, residual = (random(*shape, place=place, grad=True) for shape in ((12, 3), (4, 12), (4,), (3, 1)))
    signs = torch.tensor([1.0, -1.0] * 6, device=place)
    torch.library.opcheck(torch.ops.linmat.fwht, (x.T, signs, None, -1, "ortho", 0.5, "natural", None, False, False))
    torch.library.opcheck(torch.ops.linmat.linear, (x.T, weight, bias, residual, "gelu", "full"))


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compiles_to_one_graph_forwards_and_backwards(place, backend, dynamic):
    def function(x, weight, scale):
        y = lm.torch.linear(lm.torch.fwht(x), weight)
        return lm.torch.hadamard_transform(y[:, :6] if dynamic else y, scale)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend, dynamic=dynamic)
    for rows, scale in [(3, 0.5), (5, 0.25)][: 1 + dynamic]:
        given = [random(*shape, place=place, dtype=torch.float32, grad=True) for shape in ((rows, 12), (8, 12))]
        with lm.profile() as p:
            ours = compiled(*given, scale)
        assert [(call.op, call.device.kind) for call in p.calls] == [(op, place) for op in ("fwht", "linear", "fwht")]
        eager = function(*given, scale)
        close(ours, eager)
        close(torch.autograd.grad(ours, given, eager.detach()), torch.autograd.grad(eager, given, eager.detach()))


def test_a_changed_input_fails_the_backward_pass(place):
    x, weight = random(2, 4, place=place), random(3, 4, place=place, grad=True)
    y = lm.torch.linear(x, weight)
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_signs_from_numpy_are_those_of_the_call(place):
    x, signs = random(4, place=place, grad=True), np.array([1.0, -1.0, -1.0, -1.0])[::-1]
    expected = lm.torch.fwht(x * torch.tensor(signs.copy(), device=place))
    with torch.device("meta"):
        y = lm.torch.fwht(x, signs=signs)
    signs *= -1
    close(y, expected)
    close(*(torch.autograd.grad(each, x, x) for each in (y, expected)))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_a_sum_beyond_float16_has_the_slope_of_its_side(place, activation):
    x = torch.full((8,), 100.0, dtype=torch.float16, device=place, requires_grad=True)
    weight = torch.tensor([[-100.0] * 8, [1.0] * 8], dtype=torch.float16, device=place)
    y = lm.torch.linear(x, weight, activation=activation)
    assert y.tolist() == [0, 800]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1] * 8


@pytest.mark.parametrize("function", [lm.torch.fwht, lambda x: lm.torch.linear(x, torch.eye(4).to(x))])
def test_a_tangent_is_never_dropped(place, function):
    x, forward_ad = random(4, place=place), torch.autograd.forward_ad

    def inner(outer):
        return torch.func.jvp(lambda factor: factor * function(outer), (x,), (x,))[1]

    with pytest.raises(lm.ArgumentError, match="forward-mode"):
        torch.func.jvp(inner, (x,), (x,))
    y = function(leaf := x.clone().requires_grad_())
    with forward_ad.dual_level():
        close(function(x), y)
        with pytest.raises(lm.ArgumentError, match="forward-mode"):
            torch.autograd.grad(y, leaf, forward_ad.make_dual(x, x))


def test_refusals(place):
    x = random(2, 4, place=place)
    for error, text, action in [
        (lm.ShapeError, "expects 5", lambda: lm.torch.linear(x, random(3, 5, place=place))),
        (lm.ShapeError, "block=2", lambda: lm.torch.fwht(random(6, place=place))),
        (lm.ShapeError, "scalar", lambda: lm.torch.hadamard_transform(x.sum())),
        (lm.DTypeError, r"x\.float", lambda: lm.torch.fwht(x.long())),
        (lm.ArgumentError, "ndarray", lambda: lm.torch.linear(x, np.ones((3, 4)))),
        (lm.ArgumentError, "'tanh'", lambda: lm.torch.linear(x, x, activation="tanh")),
        (lm.ArgumentError, "element 0", lambda: lm.torch.fwht(x, signs=x[0])),
        (lm.ArgumentError, "no gradient", lambda: lm.torch.fwht(x, signs=torch.ones(4, requires_grad=True))),
        (lm.ArgumentError, "forward-mode", lambda: torch.func.jvp(lm.torch.fwht, (x,), (x,))),
        (lm.ArgumentError, "scale", lambda: lm.torch.hadamard_transform(x, torch.ones((), requires_grad=True))),
        (lm.ArgumentError, "block is True", lambda: lm.torch.fwht(x, block=True)),
        (lm.DeviceError, "meta", lambda: lm.torch.fwht(x, signs=torch.ones(4, device="meta"))),
        (lm.DeviceError, "meta", lambda: lm.torch.linear(x, x.to("meta"))),
        (lm.ArgumentError, r"linmat\.torch\.fwht", lambda: lm.fwht(x.clone().requires_grad_())),
    ]:
        with pytest.raises(error, match=text):
            action()


def test_a_transform_of_several_axes_has_its_gradient(place):
    x = torch.arange(48.0, dtype=torch.float64, device=place).reshape(12, 4).requires_grad_()
    left, right = (torch.tensor(lm.hadamard(n, "float64"), device=place) for n in x.shape)
    assert lm.torch.fwht(x, (0, 1), scale=0.5).equal(left @ x @ right.T / 2)
    assert torch.autograd.gradcheck(lambda x: lm.torch.ifwht(x, (0, 1), scale=0.5), x)
