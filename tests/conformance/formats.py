"""Random layers of any block format, each with the float64 weight that its arguments are documented to mean."""

from typing import NamedTuple

import numpy as np

import linmat as lm

BITS = (2, 3, 4, 5, 6, 8)


class Format(NamedTuple):
    bits: int
    meaning: str = "signed"
    """Or the name of the argument: "zeros", "offsets" or "levels"."""
    group_size: int | None = 32
    scale_dtype: str = "float16"

    def __str__(self):
        return "-".join(map(str, self))


EVERY_KIND = [
    Format(bits, meaning)
    for bits in BITS
    for meaning in ("signed", "zeros", "offsets", "levels")
    if (bits, meaning) != (8, "levels")
]

# Every width, meaning, dtype and kind of group, in few shader variants.
COVERING = [
    Format(2, "zeros", 16),
    Format(2, "signed", 64, "float32"),
    Format(3, "levels", 64),
    Format(4, "levels", 64),
    Format(4, "zeros", 128, "float32"),
    Format(5, "offsets", 32),
    Format(5, "levels", 96),
    Format(6, "signed", 16),
    Format(6, "levels", None, "float32"),
    Format(8, "zeros", 48),
]


def random_codes(rng, format, rows, width):
    """The arguments of `from_codes`, and their weight. All are small multiples of 1/2, so that sums are exact."""
    bits, meaning, group_size, scale_dtype = format
    group, count = group_size or width, 1 << bits
    shape = (rows, -(-width // group))

    def spread(numbers):
        return numbers.astype(np.float64).repeat(group, 1)[:, :width]

    codes = rng.integers(0, count, (rows, width)) - (count // 2 if meaning == "signed" else 0)
    scales = rng.choice([-1, 0.5, 1], shape).astype(scale_dtype)
    arguments = {"codes": codes, "scales": scales, "bits": bits, "group_size": group_size}
    if meaning == "levels":
        levels = arguments["levels"] = rng.permutation([-128, 127, *rng.integers(-127, 127, count - 2)])
        return arguments, levels[codes] * spread(scales)
    if meaning == "zeros":
        zeros = arguments["zeros"] = rng.integers(0, count + 1, shape)
        return arguments, (codes - spread(zeros)) * spread(scales)
    if meaning == "offsets":
        offsets = arguments["offsets"] = rng.integers(-count, count, shape) / 2
        return arguments, codes * spread(scales) + spread(offsets)
    return arguments, codes * spread(scales)


def random_layer(rng, format, rows, width, device, **more):
    arguments, weight = random_codes(rng, format, rows, width)
    return lm.QuantizedLinear.from_codes(**arguments, **more, device=device), weight


def turned(rng, width, block, dtype="float16"):
    """Arguments that scale and rotate the input, and the float64 matrix that does the same to a column."""
    gains, signs = rng.uniform(0.25, 4, width).astype(dtype), rng.choice([-1, 1], width)
    if not block:
        return {"gains": gains}, np.diag(gains.astype(np.float64))
    rotation = np.kron(np.eye(width // block), lm.hadamard(block, "float64")) / np.sqrt(block)
    return {"gains": gains, "signs": signs, "rotate": block}, rotation * signs * gains
