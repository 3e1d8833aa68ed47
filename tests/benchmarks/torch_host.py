"""The host time of a quantised PyTorch layer on CUDA, beside that of `F.linear`."""

import time

import torch

import linmat.torch as lt


def microseconds(call):
    loops = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        loops.append((time.perf_counter() - start) / 200)
    return min(loops) * 1e6


@torch.no_grad()
def main():
    floats = torch.nn.Linear(512, 512).cuda().half()
    layer, x = lt.quantize(floats), torch.randn(1, 512, device="cuda").half()
    weight, bias = floats.weight, floats.bias
    torch.testing.assert_close(layer(x), x @ layer.weight.clone().T + bias, rtol=0, atol=1e-2)
    calls = {
        "F.linear": lambda: torch.nn.functional.linear(x, weight, bias),
        "nn.Linear": lambda: floats(x),
        "QuantizedLinear": lambda: layer(x),
        "through the dispatcher": lambda: layer._through_operator(x, layer._arguments()),
    }
    for name, call in calls.items():
        print(f"{name:24}{microseconds(call):6.1f} µs")


if __name__ == "__main__":
    main()
