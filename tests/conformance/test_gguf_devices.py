"""`load_gguf` on every device. tests/unit/test_gguf.py compares each type with the gguf package."""

import os

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, integers, product
from .gguf_files import gguf_bytes, text


def test_a_model_loads_packed_and_runs(device, rng, tmp_path):
    # A block of Q4_1 is a scale, an offset, and 16 bytes whose low halves hold its first 16 codes.
    codes, numbers = rng.integers(0, 16, (10, 32), np.uint8), integers(rng, 10, 2).astype(np.float16)
    blocks = np.hstack([numbers.view(np.uint8), codes[:, :16] | codes[:, 16:] << 4])
    weight, norm = (codes * np.float64(numbers[:, :1]) + numbers[:, 1:]).reshape(5, 64), integers(rng, 64)
    tensors = [("weight", 3, (5, 64), blocks.tobytes()), ("norm", 0, (64,), norm.tobytes())]
    (tmp_path / "model").write_bytes(gguf_bytes(tensors, [("general.name", 8, text("tiny"))]))

    model = lm.load_gguf(tmp_path / "model", device=device)
    assert (list(model), model.metadata) == (["weight", "norm"], {"general.name": "tiny"})
    assert (model["weight"].device, model["norm"].device, model["weight"].nbytes) == (device, device, blocks.nbytes)
    assert_exact(model["weight"](model["norm"]), product(norm, weight.T))
    assert_exact(lm.Embedding.from_linear(model["weight"])([4, 0]), weight[[4, 0]])


@pytest.mark.skipif(os.name != "posix", reason="a file is kept open only where it can still be replaced")
def test_a_gpu_layer_reads_its_file_again_and_keeps_no_host_copy(gpu, rng, tmp_path):
    blocks = rng.integers(0, 256, (4096, 22), np.uint8)
    blocks[:, :2] = np.float16([0.5]).view(np.uint8)
    data = gguf_bytes([("weight", 6, (512, 256), blocks.tobytes())])
    (tmp_path / "model").write_bytes(data)
    expected = lm.load_gguf(tmp_path / "model", device="cpu")["weight"].dequantize()
    layer = lm.load_gguf(tmp_path / "model", device=gpu)["weight"]
    with lm.profile() as whole:
        assert_exact(layer.dequantize(), expected)
    with open(tmp_path / "model", "r+b") as file:
        file.write(bytes(len(data)))
    with lm.profile() as overwritten:
        assert_exact(layer.dequantize(), expected)
    assert (whole.bytes_downloaded, overwritten.bytes_downloaded) == (0, layer.nbytes)
