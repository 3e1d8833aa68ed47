"""Quantised layers on PyTorch's CUDA streams, in its CUDA graphs and under its compiler."""

import pytest

import linmat as lm

from .pytorch import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")
close = torch.testing.assert_close


def layer_and_input(rows, **options):
    torch.manual_seed(0)
    layer = lm.torch.quantize(torch.nn.Linear(768, 256).cuda().half(), **options)
    return layer, torch.randn(rows, 768, device="cuda").half()


def expected(layer, x):
    return lm.QuantizedLinear.from_state_dict(layer.state_dict(), device="cuda")(x)


@pytest.mark.parametrize("rows", [1, 2048])
@pytest.mark.parametrize("options", [{}, {"rotate": True}, {"bits": 8, "activation_bits": 8}], ids=str)
def test_a_graph_replays_on_new_values(rows, options):
    layer, x = layer_and_input(rows, **options)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        warm = layer(x)
    torch.cuda.current_stream().wait_stream(side)
    close(warm, expected(layer, x))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x * 2)
    for _ in range(2):
        x.normal_()
        graph.replay()
        close(y, expected(layer, x * 2))
        close(layer(x * 2), y)


def test_strided_misaligned_and_empty_inputs():
    layer, x = layer_and_input(4)
    for view in (x[::2], x.flatten()[1:769], x[:0], x.T.contiguous().T):
        close(layer(view), expected(layer, view.clone()))
    with pytest.raises(lm.ShapeError):
        layer(x[:, :64])


def test_the_compiler_records_the_layer_in_its_graphs():
    layer, x = layer_and_input(1)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            x.normal_()
            close(compiled(x).clone(), expected(layer, x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("autocast", [False, True])
def test_a_call_around_the_dispatcher_has_the_operators_values_and_derivatives(autocast):
    layer, x = layer_and_input(3, rotate=True)
    found = []
    for call in (layer, lambda given: layer._through_operator(given, layer._arguments())):
        given = x.float().requires_grad_()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            y = call(given)
        (first,) = torch.autograd.grad(y.square().sum(), given, create_graph=True)
        found.append((y, first, *torch.autograd.grad(first.sum(), given)))
    assert found[0][0].dtype is (torch.bfloat16 if autocast else torch.float32)
    close(*found, rtol=0, atol=0)
