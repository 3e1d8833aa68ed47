"""Choosing variants: the tables, falling back, and `lm.tune`."""

import json
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import linmat as lm
from linmat.backends.protocol import without_suspending
from linmat.backends.webgpu import gemm_choice, trials, tuner, tuning, winners
from linmat.backends.webgpu.driver import F16, MATRICES, SUBGROUPS, Limits
from linmat.backends.webgpu.target import Target
from linmat.backends.webgpu.variants import Matvec, Tile
from linmat.core.dtypes import as_dtype
from linmat.core.view import View
from linmat.engine import plan_cache
from linmat.plan.specs import Gemm

from .checks import assert_exact, integers, product
from .targets import open_target, retargeted

EVERYTHING = frozenset({F16, SUBGROUPS, MATRICES})


def chosen(m, k, n, batch=1, dtype="float32", features=EVERYTHING, family="nvidia"):
    target = Target(Limits(workgroup_bytes=48 << 10 if features else 16 << 10), tuning.FAMILIES[family], features)
    x, weight, out = (View.dense(as_dtype(dtype), (batch, *shape)) for shape in ((m, k), (n, k), (m, n)))
    spec, variant = gemm_choice.choose(Gemm(x, weight.swap_last(), out), target)
    assert target.offers(variant)
    return variant.name, gemm_choice.splits(spec, variant, target)


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        ((4096, 4096, 4096), ("gemm_128x128x16_16x8u", 1)),
        ((4095, 4097, 4093), ("gemm_128x128x16_16x8u", 1)),
        ((1024, 1024, 1024), ("gemm_64x64x32_8x4u", 1)),
        ((512, 768, 3072), ("gemm_64x64x16_8x4u", 1)),
        ((64, 4096, 11008), ("gemm_64x64x16_8x4u", 3)),
        ((24, 4096, 11008), ("gemm_32x128x32_8x4u", 3)),
        ((32, 1024, 65536), ("gemm_32x128x32_8x4u", 1)),
        ((64, 16384, 64), ("gemm_64x64x32_8x4u", 128)),
        ((16, 16, 16, 4096), ("gemm_direct", 1)),
        ((1, 4096, 16384), ("matvec_128x1x1s", 1)),
        ((1, 4096, 16384, 1, "float32", frozenset()), ("matvec_128x1x1", 1)),
        ((1, 131072, 1), ("matvec_128x1x1s", 64)),
        ((16, 4096, 16384), ("gemm_16x64x64_4x4u", 1)),
        ((8, 4096, 16384), ("matvec_16x8x1w", 1)),
        ((8, 4096, 10000), ("matvec_128x1x1", 1)),
        ((8, 4096, 768), ("matvec_128x1x1", 1)),
        ((16, 4096, 16384, 1, "float16"), ("matrices_16x64x128_16x32", 1)),
        ((4096, 4096, 4096, 1, "float16"), ("matrices_128x128x32_32x64", 1)),
        ((4096, 4096, 4096, 1, "bfloat16"), ("gemm_128x128x16_16x8u", 1)),
    ],
    ids=str,
)
def test_shapes_get_the_kernels_that_were_measured_for_them(work, expected):
    assert chosen(*work) == expected


@pytest.mark.parametrize("family", tuning.FAMILIES)
def test_every_table_serves_a_device_with_the_least_limits(family):
    for size in (1, 4, 16, 40, 4096):
        assert chosen(size, 4096, 4096, 1, "float16", frozenset(), family)[0].startswith(("gemm_", "matvec_"))


@pytest.mark.parametrize(
    ("description", "family"),
    [
        ("NVIDIA H100 80GB HBM3 (Vulkan)", "nvidia"),
        ("apple metal-3 (browser)", "apple"),
        ("Intel(R) Iris(R) Xe Graphics (D3D12)", "intel"),
        ("AMD Radeon RX 7900 XTX (RADV NAVI31) (Vulkan)", "amd"),
        ("Mali-G715 (Vulkan)", "mobile"),
        ("qualcomm adreno-7xx (browser)", "mobile"),
        ("Harmony (browser)", "portable"),
    ],
)
def test_families(description, family):
    assert tuning.family(description, False) == family
    assert tuning.family(description, True) == "software"


@pytest.fixture
def plain(shader_gpu):
    """A GPU with the portable table, no optional feature, and nothing stored."""
    return open_target("webgpu-default-limits")


@contextmanager
def spoiling(device, marker, change):
    """Changes every shader that holds `marker`, and lists those. None of them is kept afterwards."""
    backend, spoilt = device.backend, []
    real = backend.driver.create_pipeline

    def create(source, written):
        if marker in source:
            spoilt.append(source)
            source = change(source)
        return real(source, written)

    kept = backend._pipelines._kept
    with mock.patch.object(backend.driver, "create_pipeline", create), mock.patch.dict(kept):
        for key in [key for key in kept if "'BM': 32" in key]:
            del kept[key]
        yield spoilt
    plan_cache.clear()


ODD = Tile(32, 32, 8, 4, 4, unroll=False)
IN_ODD = "k += 8u"


def test_a_variant_that_does_not_compile_falls_back_once(plain, rng):
    table = tuning.PORTABLE._replace(medium=ODD)
    with spoiling(plain, IN_ODD, lambda source: source + "?") as spoilt, retargeted(plain, table=table):
        for m in (40, 44):
            a, b = integers(rng, m, 40), integers(rng, 40, 40)
            with lm.profile() as p:
                assert_exact(lm.matmul(a, b, device=plain), product(a, b))
            assert [call.kernel for call in p.calls] == [tuning.PORTABLE.medium.name]
    assert len(spoilt) == 1


def test_subgroup_matrices_are_given_up_unless_they_work(plain):
    backend = plain.backend
    assert MATRICES not in backend.driver.features
    with mock.patch.object(backend, "target", backend.target._replace(features=frozenset({MATRICES, "other"}))):
        without_suspending(trials.vet_matrices(backend, True))
        assert backend.target.features == {"other"}
    assert not backend.lost


class Page:
    text = ""

    def read(self):
        return self.text

    async def write(self, text, block):
        self.text = text
        return True


@pytest.fixture
def small_contest(plain):
    """One race between two kernels, whose times are made up once they have passed their check."""
    backend, times = plain.backend, {tuning.PORTABLE.medium: 2.0, ODD: 1.0}
    real = trials.Trial.seconds

    async def seconds(self, target, duration):
        assert await real(self, target, 1e-3) > 0
        return times[target.forced]

    with (
        mock.patch.dict(tuner.CONTESTS, {"medium": tuner.Contest("medium", [trials.Problem(40, 40, 40)])}, clear=True),
        mock.patch.dict(tuning.CANDIDATES, {"medium": (ODD,)}),
        mock.patch.object(trials.Trial, "seconds", seconds),
        mock.patch.object(backend, "notes", Page()),
        mock.patch.object(backend, "target", backend.target),
    ):
        yield times
    plan_cache.clear()


def kernel_used(device):
    with lm.profile() as p:
        assert_exact(lm.matmul(*[np.ones((40, 40), np.float32)] * 2, device=device), np.full((40, 40), 40))
    return p.calls[0].kernel


def test_tune_uses_remembers_and_forgets_the_winner(plain, small_contest, capsys):
    assert kernel_used(plain) == tuning.PORTABLE.medium.name
    result = lm.tune(plain)
    assert (result.choices, result.remembered) == ((("medium", ODD.name, 2.0),), True)
    assert "2.00 × the default" in repr(result)
    assert "1/1" in "".join(capsys.readouterr())
    assert kernel_used(plain) == ODD.name
    assert tuning.PORTABLE.with_winners(winners.read(plain.backend.notes)).medium == ODD

    assert lm.tune(plain, forget=True).choices == ()
    assert kernel_used(plain) == tuning.PORTABLE.medium.name
    assert winners.read(plain.backend.notes) == {}


def test_tune_keeps_the_default_in_a_close_race(plain, small_contest, capsys):
    small_contest[ODD] = 1.98
    assert lm.tune(plain, progress=False).choices == (("medium", tuning.PORTABLE.medium.name, 1.0),)
    assert "".join(capsys.readouterr()) == ""


@pytest.mark.parametrize(
    "change", [("p.alpha * sum", "1.001 * sum"), ("row >= p.m", "true"), ("fn main", "?")], ids=str
)
def test_tune_passes_over_a_fast_but_broken_candidate(plain, small_contest, change):
    with spoiling(plain, IN_ODD, lambda source: source.replace(*change)) as spoilt:
        assert lm.tune(plain, progress=False).choices[0].kernel == tuning.PORTABLE.medium.name
    assert spoilt


def test_other_devices_have_nothing_to_tune():
    assert lm.tune("cpu").choices == ()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{",
        "[]",
        "[" * 100_000,
        '{"format": 2, "winners": {"one_row": "matvec_32x8x1"}}',
        '{"format": 1, "winners": 3}',
    ],
    ids=lambda text: text[:30],
)
def test_damaged_or_later_results_are_ignored(text):
    page = Page()
    page.text = text
    assert tuning.PORTABLE.with_winners(winners.read(page)) == tuning.PORTABLE


def test_stored_results_of_format_1_open():
    page = Page()
    page.text = json.dumps({"format": 1, "winners": {"one_row": "matvec_32x8x1", "large": "gone", "busy": 0, "x": []}})
    assert tuning.PORTABLE.with_winners(winners.read(page)) == tuning.PORTABLE._replace(one_row=Matvec(32, 8))
