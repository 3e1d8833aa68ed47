"""`Contents`: all that a quantised layer holds, made from float weights or from codes, with every check of either."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..core import options, packing, ram
from ..core.dtypes import DType, NDArray, as_dtype, decode, float16, float32, float64
from ..core.errors import ArgumentError, DTypeError, ShapeError
from ..core.formats import MOST_TABLE_BITS, PLANES, SMALLEST_GROUP, UNIT, BlockFormat
from ..core.packing import Packed
from ..core.view import Shape, ceil_div
from ..engine import gpu_tensors, host
from ..ops.hadamard import fwht, ifwht
from ..plan import bases
from ..plan.quantized import QuantizedAffine, largest_code
from .parameter import narrowed, read

# CUDA decodes levels to float16 at this fraction of their size, and the scale makes up for it.
_SCALE_HEADROOM = 512
KIND = "QuantizedLinear"
NEAREST_BITS = (4, 8)
NEAREST_GROUP_SIZES = (32, 64, 128)
"""With `NEAREST_BITS`, the choices of `from_weights`, which are those that saved format 1 holds."""


class Contents(NamedTuple):
    op: QuantizedAffine
    packed: Packed
    bias: NDArray | None = None
    factors: NDArray | None = None
    """What multiplies each input: its gain times its sign, as float16 or float32."""

    def weight(self, rows: slice = slice(None)) -> NDArray:
        """These rows of the weight, as float32 in the original basis."""
        packed, width = self.packed.rows(rows), self.op.weight_shape[1]
        result = ram.empty((len(packed.codes), width), np.float32)
        for part in packing.row_chunks(*result.shape):
            wide = packing.weights(self.op.format, packed.rows(part), width, np.float64)
            if self.op.block is not None:
                wide = ifwht(wide, block=self.op.block, device="cpu")
            result[part] = wide if self.factors is None else wide * self.factors
        return result

    def fits_float16(self) -> bool:
        """Whether no weight or bias can overflow float16, and the top level of each group is a normal number in it.

        That must hold both as the weight is stored and in the original basis.
        """
        format, gains = self.op.format, np.abs([1.0] if self.factors is None else self.factors)
        top = max(map(abs, format.levels)) if format.levels else format.middle
        least, most = np.inf, 0.0
        for part in packing.row_chunks(*self.packed.codes.shape):
            numbers = np.abs(self.packed.scales[part].astype(np.float32))
            scales, shifts = numbers[:, :: format.numbers_per_group], numbers[:, 1::2]
            scale, shift = float(scales.max()), float(shifts.max()) if format.shift else 0.0
            reach = scale * top * format.numbers_per_group + shift * (scale if format.shift == "zeros" else 1)
            most = max(most, reach, scale * _SCALE_HEADROOM)
            least = min(least, top * float(np.where(scales > 0, scales, np.inf).min()))
        most *= max(float(gains.max()) * (self.op.block or 1) ** 0.5, 1)
        least *= min(float(np.where(gains > 0, gains, np.inf).min()), 1)
        bias = 0.0 if self.bias is None else float(np.abs(self.bias).max(initial=0))
        limits = np.finfo(np.float16)
        return least >= float(limits.smallest_normal) and max(most, bias) < float(limits.max)


def finite(data: Any, name: str, kind: str = KIND) -> NDArray:
    values, dtype = read(data, f"{kind}: {name}")
    values = decode(values, dtype or float64)
    if not np.isfinite(values).all():
        place = tuple(map(int, np.argwhere(~np.isfinite(values))[0]))
        raise ArgumentError(f"{kind}: {name} is {values[place]} at {place}, and must be finite.")
    return values


def check_matrix(name: str, shape: Shape) -> None:
    if len(shape) != 2 or not shape[1]:
        raise ShapeError(f"{KIND}: {name} has shape {shape} but must be (out_features, in_features), with some inputs.")


def _check_shape(name: str, values: NDArray, needed: Shape, weight_shape: Shape) -> None:
    if values.shape != needed:
        raise ShapeError(f"{KIND}: {name} has shape {values.shape} but weight {weight_shape} needs {needed}.")


def describe(shape: Shape, format: BlockFormat, activation_bits: Any, block: Any, activation: Any) -> QuantizedAffine:
    """The checked options of a layer whose weight has this `shape`."""
    width = shape[1]
    if activation_bits is not None:
        activation_bits = options.integer(KIND, "activation_bits", activation_bits)
        if activation_bits not in (4, 8):
            raise ArgumentError(f"{KIND}: activation_bits is {activation_bits} but must be 4 or 8.")
        if format.group(width) % UNIT:
            raise ArgumentError(
                f"{KIND}: activation_bits needs groups of a multiple of {UNIT}, and these are of {format.group_size}."
            )
    if block is not None:
        block = options.integer(KIND, "rotate", block, minimum=1)
        if width % block or not bases.base_order(block):
            advice = bases.advice("rotate", bases.blocks(width))
            raise ShapeError(f"{KIND}: {width} inputs cannot be rotated in blocks of {block}{advice}.")
    activation = options.activation(KIND, activation)
    return QuantizedAffine("quantized_linear", shape, format, activation_bits, block, activation)


def block_of(rotate: Any, width: int) -> Any:
    """The length that `rotate` asks for, not yet checked."""
    if isinstance(rotate, bool | np.bool_):
        return width if rotate else None
    return rotate


def nearest_format(width: int, bits: Any, group_size: Any) -> BlockFormat:
    if options.integer(KIND, "bits", bits) not in NEAREST_BITS:
        raise ArgumentError(f"{KIND}: bits is {bits} but must be 4 or 8.")
    if group_size is None:
        return BlockFormat(int(bits), None)
    if options.integer(KIND, "group_size", group_size) not in NEAREST_GROUP_SIZES or width % group_size:
        fitting = ", ".join(map(str, [*(size for size in NEAREST_GROUP_SIZES if width % size == 0), None]))
        error = ShapeError if group_size in NEAREST_GROUP_SIZES else ArgumentError
        raise error(f"{KIND}: group_size is {group_size}, and for {width} inputs the choice is {fitting}.")
    return BlockFormat(int(bits), int(group_size))


def round_to_codes(weight: NDArray, bits: int, group_size: int) -> tuple[NDArray, NDArray]:
    """int8 codes in the shape of the float64 `weight`, and a float32 scale for each group."""
    width = weight.shape[1]
    if width % group_size:
        codes, scales = round_to_codes(np.pad(weight, ((0, 0), (0, -width % group_size))), bits, group_size)
        return codes[:, :width], scales
    groups, largest = weight.reshape(len(weight), width // group_size, group_size), largest_code(bits)
    with np.errstate(over="ignore"):
        scales = (np.abs(groups).max(-1) / largest).astype(np.float32)
    codes = np.rint(groups / np.where(scales > 0, scales, np.inf)[..., None]).clip(-largest, largest)
    return codes.astype(np.int8).reshape(weight.shape), scales


def from_weights(op: QuantizedAffine, weight: NDArray, bias: Any, seed: Any) -> Contents:
    """Rotates the finite `weight` in float64 if `op` says so, and rounds it to the nearest codes."""
    rows, width = weight.shape
    rng = np.random.default_rng(options.integer(KIND, "seed", seed, minimum=0))
    signs = None if op.block is None else np.array(1 - 2 * rng.integers(0, 2, width), np.float32)
    packed = Packed.empty(op.format, rows, width)
    for part in packing.row_chunks(rows, width):
        wide = weight[part].astype(np.float64)
        if signs is not None:
            wide = fwht(wide, block=op.block, signs=signs, device="cpu")
        codes, scales = round_to_codes(wide, op.format.bits, op.format.group_size or width)
        packing.pack(op.format, codes, scales, None, packed.rows(part))
    return completed(op, packed, bias, signs)


def completed(op: QuantizedAffine, packed: Packed, bias: Any, factors: NDArray | None) -> Contents:
    """Checks what is left: the weight's range and the bias."""
    rows, width = op.weight_shape
    # No level passes 256, so only scales or shifts that are huge call for a look at the weights themselves.
    if not float(np.abs(packed.scales).max(initial=0)) < 2.0**60:
        for part in packing.row_chunks(rows, width):
            with np.errstate(invalid="ignore"):
                sizes = np.abs(packing.weights(op.format, packed.rows(part), width, np.float64))
            if not (sizes <= 2.0**128).all():
                raise ArgumentError(f"{KIND}: the weight is too large for float32.")
    if bias is not None:
        bias = finite(bias, "bias")
        _check_shape("bias", bias, (rows,), op.weight_shape)
        bias = narrowed(bias, None, float32).copy()
    return Contents(op, packed, bias, factors)


def integer_codes(data: Any) -> NDArray:
    codes, form = host.coerce(gpu_tensors.to_host(data), f"{KIND}: codes")
    if (dtype := form.dtype(f"{KIND}: codes")) or codes.dtype.kind not in "iu":
        raise DTypeError(f"{KIND}: codes must be integers, not {dtype or codes.dtype}. Round and convert them first.")
    check_matrix("codes", codes.shape)
    return codes


def check_range(format: BlockFormat, codes: NDArray) -> None:
    lowest, highest = format.code_range
    if codes.size and not lowest <= int(codes.min()) <= int(codes.max()) <= highest:
        kind = "signed, since there are no zeros or levels," if format.signed else "unsigned,"
        raise ArgumentError(
            f"{KIND}: codes go from {codes.min()} to {codes.max()}, which is out of range: "
            f"these {format.bits}-bit codes are {kind} from {lowest} to {highest}."
        )


def group_size_of(width: int, scales: NDArray) -> int | None:
    """What the number of scales in a row implies: equal groups, or else a power of two with a short last group."""
    groups = scales.shape[1] if scales.ndim == 2 else 0
    if not 1 <= groups <= width:
        raise ShapeError(f"{KIND}: scales has shape {scales.shape} but must be (out_features, groups).")
    if groups == 1:
        return None
    if width % groups == 0:
        return width // groups
    size = 1 << (ceil_div(width, groups) - 1).bit_length()
    if ceil_div(width, size) != groups:
        raise ShapeError(f"{KIND}: scales has {groups} groups, which do not divide {width} inputs. Pass group_size.")
    return size


class Groups(NamedTuple):
    """A checked format, with the numbers of each group in its dtype."""

    format: BlockFormat
    scales: NDArray
    shifts: NDArray | None


def groups_of(
    shape: Shape, scales: NDArray, bits: Any, group_size: Any, scale_dtype: Any, meanings: dict[str, Any]
) -> Groups:
    """`meanings` holds the caller's "zeros", "offsets" and "levels", of which at most one may be given."""
    if options.integer(KIND, "bits", bits) not in PLANES:
        raise ArgumentError(f"{KIND}: bits is {bits} but must be one of {', '.join(map(str, PLANES))}.")
    if group_size is not None:
        group_size = options.integer(KIND, "group_size", group_size, minimum=1)
        if group_size % SMALLEST_GROUP and group_size < shape[1]:
            raise ShapeError(
                f"{KIND}: the groups are of {group_size} inputs, and must be whole rows or of a multiple of "
                f"{SMALLEST_GROUP}. If the last group of a row is short, pass group_size."
            )
        if group_size % SMALLEST_GROUP:
            group_size = None
    given = [name for name, value in meanings.items() if value is not None]
    if len(given) > 1:
        raise ArgumentError(f"{KIND}: {' and '.join(given)} were given, and a format has only one of them.")
    shift = given[0] if given and given != ["levels"] else None
    levels = _table(meanings["levels"], int(bits)) if given == ["levels"] else None
    format = BlockFormat(int(bits), group_size, float32, levels, shift)

    needed = (shape[0], format.groups(shape[1]))
    _check_shape("scales", scales, needed, shape)
    shifts = None
    if shift is not None:
        shifts = finite(meanings[shift], shift)
        shifts = shifts if shifts.ndim else np.broadcast_to(shifts, needed)
        _check_shape(shift, shifts, needed, shape)
    dtype = _scale_dtype(scale_dtype, scales, shifts)
    shifts = None if shifts is None else _held_as(dtype, shifts, str(shift))
    return Groups(format._replace(scale_dtype=dtype), _held_as(dtype, scales, "scales"), shifts)


def _table(data: Any, bits: int) -> tuple[int, ...]:
    levels = finite(data, "levels").astype(np.float64)
    if bits > MOST_TABLE_BITS:
        raise ArgumentError(f"{KIND}: levels is for codes of up to {MOST_TABLE_BITS} bits, and these have {bits}.")
    if levels.shape != (1 << bits,):
        raise ShapeError(f"{KIND}: levels has shape {levels.shape} but {bits}-bit codes need ({1 << bits},).")
    wrong = levels[levels != np.rint(levels).clip(-128, 127)]
    if wrong.size:
        raise ArgumentError(
            f"{KIND}: levels holds {wrong[0]}, and must be whole numbers from -128 to 127, which kernels look up as "
            "bytes. Stretch the table to that range, round it, and shrink the scales to match."
        )
    return tuple(map(int, levels))


def _scale_dtype(asked: Any, scales: NDArray, shifts: NDArray | None) -> DType:
    if asked is None:
        with np.errstate(over="ignore"):
            exact = shifts is None or (shifts.astype(np.float16) == shifts).all()
        return float16 if scales.dtype.name == "float16" and exact else float32
    dtype = as_dtype(asked)
    if dtype not in (float16, float32):
        raise DTypeError(f"{KIND}: scale_dtype is {dtype} but must be float16 or float32.")
    return dtype


def _held_as(dtype: DType, values: NDArray, name: str) -> NDArray:
    """A rounded copy, unless the dtype's range would lose the values."""
    with np.errstate(over="ignore"):
        held = values.astype(dtype.storage)
    if values.size and values.dtype != held.dtype:
        largest = np.abs(values.astype(np.float64)).max()
        if np.abs(held.astype(np.float64) - values).max() > largest / 1024:
            remedy = ' Pass scale_dtype="float32".' if dtype is float16 else ""
            raise DTypeError(f"{KIND}: the largest of {name} is {largest:g}, outside the range of {dtype}.{remedy}")
    return held


def input_factors(op: QuantizedAffine, gains: Any, signs: Any) -> NDArray | None:
    """Gains times signs. They share a vector, since a rotation's kernel multiplies by one anyway."""
    width = op.weight_shape[1]
    if signs is not None and op.block is None:
        raise ArgumentError(f"{KIND}: signs belong to a rotation. Pass rotate too: True, or the length of its blocks.")
    if gains is None and op.block is None:
        return None
    factors: NDArray = np.ones(width, np.float32)
    if gains is not None:
        gains = finite(gains, "gains")
        _check_shape("gains", gains, (width,), op.weight_shape)
        if gains.min() < 0:
            raise ArgumentError(f"{KIND}: gains holds {gains.min()}, and none may be negative.")
        factors = np.abs(_held_as(float16 if gains.dtype.name == "float16" else float32, gains, "gains"))
    if signs is not None:
        signs = finite(signs, "signs")
        _check_shape("signs", signs, (width,), op.weight_shape)
        if (np.abs(signs) != 1).any():
            raise ArgumentError(f"{KIND}: signs must all be +1 or -1, and one is {signs[np.abs(signs) != 1][0]}.")
        factors *= signs.astype(factors.dtype)
    return factors


def packed_codes(groups: Groups, width: int, codes_of: Callable[[slice], NDArray]) -> Packed:
    """`codes_of` gives the codes of some rows, so that all of them need never be unpacked at once."""
    format, scales, shifts = groups
    packed = Packed.empty(format, len(scales), width)
    for part in packing.row_chunks(len(scales), width):
        packing.pack(format, codes_of(part), scales[part], None if shifts is None else shifts[part], packed.rows(part))
    return packed
