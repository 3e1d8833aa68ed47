"""Every CUDA kernel variant compiles, and the cache on disk survives damage. NVRTC needs no GPU."""

import functools
import hashlib
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path

import pytest

import linmat as lm
from linmat.backends.cuda import lower_fwht, tuning
from linmat.backends.cuda.kernel import Kernel, Source
from linmat.backends.cuda.lowering import lower
from linmat.core.dtypes import as_dtype, bfloat16, bool_, float16, float32, float64, int32
from linmat.core.formats import PLANES, SHIFTS, BlockFormat
from linmat.core.scalars import ACTIVATIONS, SCALARS
from linmat.core.view import View
from linmat.plan import bases
from linmat.plan.attention import Attend
from linmat.plan.elementwise import Expression, copy
from linmat.plan.fusion import Fused, Node
from linmat.plan.gather import Put, Take
from linmat.plan.prologue import WithPrologue
from linmat.plan.quantized import QuantizedAffine
from linmat.plan.reductions import reduce
from linmat.plan.rotary import Rotate, RotateAndCache
from linmat.plan.specs import Checked, Dequantize, Gemm, Hadamard, Quantize, QuantizedGemm, RowOp, Scan, Scratch, TopK

from ..conformance.formats import COVERING

if sys.platform == "darwin":
    pytest.skip("there is no CUDA for macOS", allow_module_level=True)

from linmat.backends.cuda import compiler

CARDS = [tuning.Target(75, 40, 64 << 10), tuning.Target(80, 108, 163 << 10), tuning.Target(90, 132, 227 << 10)]
NEED_SM_80 = {"attention_tensor.cu", "fwht_tensor.cu", "gemm_quantized_tensor.cu", "quantized_input.cu"}
NEED_SM_90 = {"gemm_quantized_hopper.cu"}
ABSENT = {75: NEED_SM_80 | NEED_SM_90, 80: NEED_SM_90, 90: set()}
NARROW = (float32, float16, bfloat16)
# (x - x.max(-1)) / (x < that).sum(-1), which has totals of floats and of integers.
_NODES = [("maximum", (-1,), True), ("subtract", (-1, 0)), ("less", (-1, 1)), ("add", (2,), True), ("divide", (1, 3))]
SHARES = Fused("shares", 1, tuple(Node(*node) for node in _NODES), (4,))


def every_function(view, integer):
    """One formula with each row of the table that has a form for this sort of number."""
    rows = [row for row in SCALARS.values() if (row.integers if integer else row.cuda)]
    steps = tuple((row.name, (0,) * row.arity) for row in rows)
    return Expression("all", 1, steps).spec([view], view._replace(dtype=bool_ if integer else view.dtype))


def reductions():
    """Each reduction, each dtype and each way to load, though not in every combination."""
    dense, scratch = View.dense, Scratch(5)
    for name, dtype, result, shape, axis in [
        ("sum", float32, float32, (4, 1 << 20), 1),
        ("sum", bool_, int32, (64, 64), 0),
        ("mean", bfloat16, bfloat16, (64, 7), 0),
        ("max", float16, float16, (64, 64), 1),
        ("min", int32, int32, (64, 3), 1),
        ("argmax", float64, int32, (1 << 16, 64), 0),
        ("argmin", int32, int32, (64, 64), 1),
        ("std", int32, float32, (64, 64), 0),
        ("all", bool_, bool_, (64, 64), 1),
    ]:
        yield from reduce(name, dense(dtype, shape), [axis], dense(result, (shape[1 - axis],)), scratch)
    for dtype, held in ((float16, float32), (bool_, int32), (float64, float64)):
        yield Scan(held, dense(dtype, (2, 64)), dense(held, (2, 64)))
        yield from (TopK(dense(dtype, (2, 5000)), dense(dtype, (2, k)), dense(int32, (2, k))) for k in (50, 5000))


def quantized_layers():
    """Each way to feed the tensor cores, and the slabs."""
    table = BlockFormat(4, 64, float16, tuple(range(-128, 128, 16)))
    for format, m, dtype, activation_bits, block in [
        (BlockFormat(4, 128), 32, float16, None, None),
        (table, 1, float32, None, 64),
        (table, 2, float32, None, 64),
        (table, 200, bfloat16, None, 64),
        (table, 4096, float16, None, 64),
        (BlockFormat(3, 16, float16, None, "zeros"), 3, float32, None, None),
        (BlockFormat(8, None), 4096, float16, 8, None),
        (BlockFormat(5, 32, float32, None, "offsets"), 9, float32, 8, 32),
    ]:
        op = QuantizedAffine("layer", (4096, 256), format, activation_bits, block, None, fits_float16=True)
        codes, high_codes = (View.dense(int32, (4096, 8 * bits)) if bits else None for bits in PLANES[format.bits])
        scales = View.dense(format.scale_dtype, (4096, format.groups(256) * format.numbers_per_group))
        operands = [View.dense(dtype, (m, 256)), codes, scales, None, block and View.dense(float16, (256,)), high_codes]
        prologue = [View.dense(float32, (256,)), operands[0]] if m <= 3 else [None, None]
        op = WithPrologue(op, 1e-6, "silu") if prologue[0] else op
        operands += [None, *filter(None, prologue)]
        yield from op.specs(operands, View.dense(dtype, (m, 4096)), Scratch(10))


def attention():
    """Each kernel, with each sort of mask and of load."""
    dense, scratch = View.dense, Scratch(6)
    for dtype, queries, keys, width, mask in [
        (float16, 1, 2048, 64, None),
        (float64, 2, 5000, 7, dense(bool_, (5000,))),
        (float32, 100, 100, 80, dense(float32, (100,))),
        (bfloat16, 100, 100, 64, None),
    ]:
        q, k = dense(dtype, (2, queries, width)), dense(dtype, (1, keys, width))
        yield from Attend("attention").specs([q, k, k, mask, dense(int32, ())], q, scratch)
    x, positions = dense(float32, (3, 1, 8)), dense(int32, (1,))
    rotate, scratch.results = Rotate("rope", 10.0, None, False), [dense(float32, (1, 1, 8))]
    yield from rotate._replace(interleaved=True).specs([x, positions], x._replace(dtype=float64), scratch)
    yield from RotateAndCache("cache", rotate, (), True).specs([x, positions], dense(float16, (2, 1, 4, 8)), scratch)


def specs():
    """Work that reaches each variant. The FWHT's casts and signs, which only touch its ends, come at one length."""
    dense = View.dense
    for dtype in (float32, float64):
        square = dense(dtype, (1, 4, 4))
        yield from (Gemm(square, square, square), copy(square, square))
        yield copy(dense(float16, (1 << 21,)), dense(dtype, (1 << 21,)))
        yield from Take("take").specs([square, dense(int32, (1,))], square, Scratch(3))
        yield from Put("put", (1, 4, 4), 1, wraps=True, distinct=False).specs(
            [square, dense(int32, (4,))], square, Scratch(3)
        )
        for n in (4, 100, 5000):
            yield from SHARES.specs([dense(dtype, (2, n))], dense(dtype, (2, n)), Scratch(2))
        for op, n in (("softmax", 5), ("softmax", 1 << 16), ("layer_norm", 4096)):
            row = dense(dtype, (2, n))
            yield RowOp(op, row, row, *[row, row] * (op != "softmax"))
        yield copy(dense(dtype, (256, 257)).swap_last(), dense(float16, (257, 256)))
        yield Hadamard(square.swap_last(), square, order="zigzag" if dtype is float64 else "natural")
        yield from (Gemm(square, square, square, activation=name) for name in ACTIVATIONS)
        yield every_function(square, integer=False)
    yield from reductions()
    yield from quantized_layers()

    yield from attention()
    yield every_function(dense(int32, (1, 4, 4)), integer=True)
    for rows, b, n in itertools.product(tuning.MATVEC_ROWS, NARROW, (1024, 16384)):
        for a in {b, float32}:
            yield Gemm(dense(a, (1, rows, 4096)), dense(b, (1, n, 4096)).swap_last(), dense(a, (1, rows, n)))
    for bits, dtype in itertools.product(range(lower_fwht.MAX_ROW_BITS + 1), NARROW):
        yield Hadamard(dense(dtype, (8, 1 << bits)), dense(dtype, (8, 1 << bits)))
    for bits in range(lower_fwht.MAX_COLUMN_BITS + 1):
        columns = dense(float32, (1 << bits, 8192)).swap_last().narrow(0, 0, 4100)
        yield Hadamard(columns._replace(offset=4), columns._replace(strides=(1, 4100), offset=4, dtype=float16))
    for (order, run), dtype in zip([(12, 16), (20, 256), (28, 512)], NARROW, strict=True):
        row = dense(dtype, (8, order * run))
        signs = dense(dtype, (order * run,)).broadcast(row.shape)
        for side in ({}, {"signs_before": signs}, {"signs_after": signs}):
            yield Hadamard(row, row, base=bases.generate(order), **side)
    for (order, run), dtype in zip([(36, 16), (20, 2), (148, 256)], NARROW, strict=True):
        row = dense(dtype, (8, order * run))
        yield Hadamard(row, row, signs_after=row.subscript(0).broadcast(row.shape), base=bases.generate(order))
    for shape, order in [((8, 4096), "sequency"), ((1, 1 << 20), "natural")]:
        yield Hadamard(dense(float32, shape), dense(float32, shape), order=order)
    lines = dense(float32, (12, 64)).swap_last()
    yield Hadamard(lines, lines, base=bases.generate(12))
    lines = dense(float16, (576, 64)).swap_last()
    yield Hadamard(lines, lines, base=bases.generate(36))
    whole, faults = dense(int32, (2, 1 << 16)), dense(int32, (2,))
    yield Hadamard(whole, whole, checked=Checked(faults, halves=False))
    yield Hadamard(whole, whole, order="sequency", checked=Checked(faults, halves=True))
    ragged = dense(float16, (256, 61)).swap_last()
    yield Hadamard(ragged, ragged, signs_before=ragged, order="dyadic")
    words, scales = dense(int32, (4, 8)), dense(float32, (4, 1))
    yield Quantize(dense(float32, (4, 32)), words, scales, 32, 7)
    for m, bits, dtype in zip(itertools.cycle((1, 4, 4)), itertools.cycle((4, 8)), (*NARROW, int32)):
        x_scales = scales if dtype is int32 else None
        yield QuantizedGemm(
            dense(dtype, (m, 32)), words, scales, dense(float32, (m, 4)), BlockFormat(bits, 32), 32, None, x_scales
        )
    for index, (bits, meaning, group, scale_dtype) in enumerate(COVERING):
        levels = tuple(range(-128, -128 + (1 << bits))) if meaning == "levels" else None
        format = BlockFormat(bits, group, as_dtype(scale_dtype), levels, meaning if meaning in SHIFTS else None)
        rounded = index % 2 and format.group(32) == 32
        x, out = dense(int32 if rounded else float16, (1 + index % 3, 32)), dense(float32, (1 + index % 3, 4))
        yield QuantizedGemm(x, words, scales, out, format, format.group(32), words, scales if rounded else None)
        if index % 3 == 0:
            yield Dequantize(words, scales, out, format, format.group(32), words)
    for (x, out), when in zip(itertools.permutations(NARROW, 2), itertools.cycle(("signs_before", "signs_after"))):
        yield Hadamard(dense(x, (8, 2048)), dense(out, (8, 2048)), **{when: dense(x, (2048,)).broadcast((8, 2048))})


@pytest.fixture
def earlier_builds(request, tmp_path, monkeypatch):
    """Keeps compiled kernels in pytest's cache, so that a run compiles only what changed. --cache-clear forgets them.

    A kernel's entry is named by its variant, its sources and NVRTC's version. The folder's name adds the options.
    """
    options = hashlib.sha256(Path(compiler.__file__).read_bytes()).hexdigest()[:16]
    cache = getattr(request.config, "cache", None)
    monkeypatch.setenv("LINMAT_CACHE_DIR", str(cache.mkdir(f"kernels-{options}") if cache else tmp_path))


@functools.cache
def kernels(card):
    return [step for spec in specs() for step in lower(spec, card, Scratch(5)) if isinstance(step, Kernel)]


def to_compile(card):
    """The variants that no older card has, and one of each file for the lines that depend on the architecture."""
    sources = [step.source for step in kernels(card)]
    older = {step.source for each in CARDS[: CARDS.index(card)] for step in kernels(each)}
    return (set(sources) - older) | set({source.filename: source for source in sources}.values())


@pytest.mark.usefixtures("earlier_builds")
@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm_{card.capability}")
def test_every_variant_compiles(card):
    assert all(step.shared_bytes <= card.shared_bytes and step.threads <= 1024 for step in kernels(card))
    sources = to_compile(card)
    files = {file.name for file in (resources.files("linmat.native") / "cuda").iterdir() if file.name.endswith(".cu")}
    assert {source.filename for source in sources} == files - ABSENT[card.capability]
    with ThreadPoolExecutor(2) as pool:
        images = pool.map(compiler.image, sources, itertools.repeat(card.capability))
        assert all(code.startswith(b"\x7fELF") for code in images)


SMALL = Source.of("claim.cu", WRAPS=1, THREADS=64)


def test_a_newer_card_gets_ptx():
    assert b".entry run" in compiler.build(SMALL, 999)


def test_a_compile_error_is_reported():
    with pytest.raises(lm.DeviceError, match="nonsense"):
        compiler.build(Source.of("claim.cu", WRAPS="nonsense", THREADS=64), 90)


def test_the_cache_is_used_and_rebuilt_when_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("LINMAT_CACHE_DIR", str(tmp_path))
    code = compiler.image(SMALL, 90)
    (file,) = (tmp_path / "cuda").iterdir()
    whole = file.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "build", None)
        assert compiler.image(SMALL, 90) == code
    for damaged in (b"", whole[:-9], whole[:99] + b"\xaa" + whole[100:]):
        file.write_bytes(damaged)
        assert compiler.image(SMALL, 90) == code
        assert file.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LINMAT_CACHE_DIR", str(tmp_path / "file"))
    assert compiler.image(SMALL, 90).startswith(b"\x7fELF")
