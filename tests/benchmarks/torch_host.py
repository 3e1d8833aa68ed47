"""The host time of calls on PyTorch's CUDA tensors, beside that of `F.linear` in the same mode."""

import time
from contextlib import nullcontext

import torch
from torch.nn import functional

import linmat as lm
import linmat.torch as lt

from .timing import print_table


def microseconds(*calls):
    """For each call, the best of 15 interleaved loops."""
    loops = [[] for _ in calls]
    for _ in range(15):
        for call, taken in zip(calls, loops, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                call()
            taken.append((time.perf_counter() - start) / 200)
    return [min(taken) * 1e6 for taken in loops]


def row(name, ours, theirs):
    torch.testing.assert_close(ours(), theirs(), rtol=0, atol=2e-2)
    times = microseconds(ours, theirs)
    return name, *(f"{each:.1f} µs" for each in times), f"{times[0] / times[1]:.2f}"


def quantized(name, dtype, needs_gradient=False, scope=nullcontext):
    layer = lt.quantize(torch.nn.Linear(512, 512).to("cuda", dtype))
    weight, bias = layer.weight.clone(), layer.bias.clone()
    x = torch.randn(1, 512, device="cuda", dtype=dtype, requires_grad=needs_gradient)
    with scope():
        return row(name, lambda: layer(x), lambda: functional.linear(x, weight, bias))


def floats():
    x, weight, bias = (torch.randn(shape, device="cuda") for shape in ((1, 64), (64, 64), (64,)))
    return row("`lm.linear`", lambda: lm.linear(x, weight, bias), lambda: functional.linear(x, weight, bias))


def main():
    def autocast():
        return torch.autocast("cuda", torch.float16)

    rows = [
        quantized("A quantised layer", torch.float16),
        quantized("The same, for an input that needs a gradient", torch.float16, True),
        quantized("Under autocast, from float16", torch.float16, False, autocast),
        quantized("Under autocast, from float32", torch.float32, False, autocast),
        quantized("Under autocast, from float16, with a gradient", torch.float16, True, autocast),
        floats(),
    ]
    print_table(("Host time", "linmat", "`F.linear`", "Ratio"), rows)


if __name__ == "__main__":
    main()
