"""`wgsl_kernel`: a user's own shader gives right results or a typed error, and never costs the device."""

from functools import cache

import numpy as np
import pytest

import linmat as lm
from linmat import ShaderError, wgsl_kernel
from linmat.backends.webgpu.driver import F16

from .checks import assert_exact, guarded, integers, placed
from .targets import retargeted

AXPY = """\
struct Params { a: f32, shift: i32, repeat: u32, }
@group(0) @binding(0) var<uniform> p: Params;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let i = id.x + 64 * id.y;
  if (i < arrayLength(&y)) { y[i] += p.a * x[arrayLength(&x) - 1 - i] + f32(p.shift) * f32(p.repeat); }
}
"""
PLAIN = {"a": 2, "shift": 0, "repeat": 0, "workgroups": 4}

# Bindings as a tutorial might number them, and declarations that only look like some.
SWAP = """\
/* @group(0) @binding(7) var<storage> a: f32; /* nested */ var<uniform> b: f32; */
@binding(30) @group(1) var<storage,read_write> second : array< vec2<f32> > ; // var<storage> c: f32; /*
@group(0) @binding(5)
var<storage, read_write> first: array<vec2f>;
override WIDTH = 4u;
struct Pair { halves: array<f32, 2>, }
var<workgroup> held: array<Pair, WIDTH * 2>;
@compute @workgroup_size(WIDTH) fn main(@builtin(local_invocation_index) i: u32) {
  held[i] = Pair(array(first[i].x, first[i].y));
  first[i] = second[i];
  second[i] = -vec2(held[i].halves[0], held[i].halves[1]);
}
"""

LOOKUP = """\
@group(0) @binding(0) var<storage> ids: array<i32>;
@group(0) @binding(1) var<storage> pairs: array<u32>;
@group(0) @binding(2) var<storage, read_write> sums: array<f32>;
@group(0) @binding(3) var<uniform> scale: f32;
@compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) {
  sums[id.x] = dot(unpack2x16float(pairs[ids[id.x]]), vec2(scale));
}
"""


@cache
def compiled(source, device):
    return wgsl_kernel(source, name="mine", device=device)


@pytest.fixture
def axpy(webgpu):
    """The kernel. Whatever the test did, the device must be whole afterwards."""
    kept = lm.asarray([1.0, 2.0], "float32", webgpu)
    yield compiled(AXPY, webgpu)
    assert_exact(kept, [1, 2])


def test_arrays_and_values_reach_the_shader(axpy, rng):
    a, b = integers(rng, 2, 100), integers(rng, 2, 100)
    x, y = lm.asarray(a, device=axpy.device), lm.asarray(b, device=axpy.device)
    axpy(x, y, a=0.5, shift=-3, repeat=5, workgroups=4)
    axpy(y=y, x=x, a=np.float32(2), shift=np.int64(1), repeat=2, workgroups=(1, 4))
    assert_exact(y, b + 2.5 * a[::-1, ::-1] - 13)
    assert_exact(x, a)
    assert repr(axpy) == f"<WGSL kernel mine(x, y, *, a, shift, repeat, workgroups) on {axpy.device}>"


@pytest.mark.parametrize(("lead", "gap", "transposed"), [(0, 0, False), (64, 0, False), (1, 0, False), (4, 3, True)])
def test_any_view_is_seen_in_row_order_and_its_neighbours_are_kept(axpy, rng, lead, gap, transposed):
    a, b = integers(rng, 7, 9), integers(rng, 7, 9)
    x = placed(a, "float32", axpy.device, transposed=transposed, lead=lead)
    with guarded((7, 9), "float32", axpy.device, lead=lead, gap=gap) as y:
        y[...] = b
        axpy(x, y, **PLAIN)
        assert_exact(y, b + 2 * a[::-1, ::-1])


@pytest.mark.parametrize("start", [0, 64, 128])
def test_an_input_that_shares_the_output_is_as_if_copied_first(axpy, rng, start):
    a = integers(rng, 256)
    both = lm.asarray(a, device=axpy.device)
    axpy(both[start : start + 128], both[:128], **PLAIN)
    assert_exact(both, np.concatenate([a[:128] + 2 * a[start : start + 128][::-1], a[128:]]))


def test_two_outputs_may_share_a_buffer_but_not_overlap(webgpu):
    swap, a = compiled(SWAP, webgpu), np.arange(128, dtype="float32")
    both = lm.asarray(a, device=webgpu)
    with pytest.raises(lm.ArgumentError, match="first and second overlap"):
        swap(both[:8], both[4:12], workgroups=1)
    with pytest.raises(lm.ShapeError, match="a multiple of 8"):
        swap(both[:7], both[64:72], workgroups=1)
    swap(both[:8], both[64:72], workgroups=1)
    a[:8], a[64:72] = a[64:72].copy(), -a[:8]
    assert_exact(both, a)


def test_ids_and_the_bits_of_half_types_can_be_read(webgpu):
    lookup, sums = compiled(LOOKUP, webgpu), lm.zeros(2, device=webgpu)
    ids, pairs = lm.asarray([9, 2, 0], "int32", webgpu)[1:], lm.asarray([1, 2, 3, 4, 5, 6], "float16", webgpu)
    lookup(ids, pairs, sums, scale=10, workgroups=2)
    assert_exact(sums, [110, 30])
    with pytest.raises(lm.ShapeError, match="pairs has 10 bytes"):
        lookup(ids, pairs[:5], sums, scale=1, workgroups=2)


def test_ids_that_a_shader_wrote_are_not_taken_for_the_old_ones(webgpu):
    source = """@group(0) @binding(0) var<storage, read_write> ids: array<i32>;
    @compute @workgroup_size(1) fn main() { ids[0] -= 7; }"""
    ids, table = lm.asarray([9], "int32", webgpu), lm.asarray([10, 11, 12], "float32", webgpu)
    compiled(source, webgpu)(ids, workgroups=1)
    assert (ids.tolist(), lm.take(table, ids).tolist()) == ([2], [12])


def test_f16_works_where_the_device_has_it(webgpu):
    source = """enable f16;
    @group(0) @binding(0) var<storage, read_write> x: array<f16>;
    var<workgroup> all_of_the_default_limit: array<vec4h, 2048>;
    @compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) { x[id.x] *= 2; }"""
    if F16 not in webgpu.backend.driver.features:
        with pytest.raises(ShaderError, match=r"line 1: .*f16"):
            compiled(source, webgpu)
        return
    x = lm.asarray([1, 2, 3, 4], "float16", webgpu)
    with pytest.raises(lm.ShapeError, match="a multiple of 4"):
        compiled(source, webgpu)(x[:3], workgroups=3)
    compiled(source, webgpu)(x, workgroups=3)
    assert_exact(x, [2, 4, 6, 4])


def test_it_outlives_a_lost_device(webgpu):
    device = lm.Device(webgpu._adapter, "doomed")
    kernel, old = wgsl_kernel(AXPY, device=device), lm.empty(2, device=device)
    device.backend.driver.destroy()
    with pytest.raises(lm.DeviceLostError):
        old.numpy()
    with pytest.raises(lm.DeviceLostError):
        kernel(old, old, **PLAIN)
    x, y = (lm.asarray([1, 2], "float32", device) for _ in range(2))
    kernel(x, y, **PLAIN)
    assert_exact(y, [5, 4])


def test_what_was_known_of_written_signs_is_forgotten(axpy):
    signs, x = (lm.asarray(np.ones(4, "float32"), device=axpy.device) for _ in range(2))
    lm.fwht(x, signs=signs)
    axpy(x, signs, **PLAIN)
    assert_exact(signs.to("cpu"), [3] * 4)
    with pytest.raises(lm.ArgumentError, match="signs"):
        lm.fwht(x, signs=signs)


def test_a_profile_names_the_kernel(axpy):
    x, y = lm.zeros(8, device=axpy.device), lm.zeros(8, device=axpy.device)
    with lm.profile() as profile:
        axpy(x, y, **PLAIN | {"shift": 3, "repeat": 1})
    assert [(call.op, call.kernel, call.device) for call in profile.calls] == [("wgsl", "mine", axpy.device)]
    assert_exact(y, [3] * 8)


def test_capture_replays_it(axpy, rng):
    def step(x, y):
        axpy(x.T, y, **PLAIN)
        return y + 1

    replay = lm.capture(step, lm.zeros((3, 5), device=axpy.device), lm.zeros((5, 3), device=axpy.device))
    for _ in range(2):
        a, b = integers(rng, 3, 5), integers(rng, 5, 3)
        y = lm.asarray(b, device=axpy.device)
        assert_exact(replay(lm.asarray(a, device=axpy.device), y), b + 2 * a.T[::-1, ::-1] + 1)
        assert_exact(y, b + 2 * a.T[::-1, ::-1])


def test_wrong_calls_are_refused_and_change_nothing(axpy):
    x, y = lm.asarray(np.ones(1024, "float32"), device=axpy.device), lm.zeros(1024, device=axpy.device)
    for arrays, changes, error, message in [
        ((x,), {}, lm.ArgumentError, r"no value was given for y\. Call it as mine\(x, y, \*, a, shift, repeat, work"),
        ((x, y, y), {}, lm.ArgumentError, "3 arrays were given, but the shader binds 2"),
        ((x, y), {"b": 1}, lm.ArgumentError, "has no b"),
        ((x, y), {"y": y}, lm.ArgumentError, "y was given twice"),
        ((np.ones(8), y), {}, lm.ArgumentError, "x is a ndarray"),
        ((x.to("cpu"), y), {}, lm.DeviceError, "x is on cpu"),
        ((lm.empty(8, "float16", axpy.device), y), {}, lm.DTypeError, "x is float16"),
        ((x[:0], y), {}, lm.ShapeError, "x is empty"),
        ((x, y), {"a": "2"}, lm.ArgumentError, "a is '2'"),
        ((x, y), {"a": 1e39}, lm.ArgumentError, "finite as an f32"),
        ((x, y), {"a": 10**400}, lm.ArgumentError, "finite as an f32"),
        ((x, y), {"shift": 1.5}, lm.ArgumentError, "shift is 1.5"),
        ((x, y), {"repeat": -1}, lm.ArgumentError, "out of range for u32"),
        ((x, y), {"workgroups": 1024 / 64}, lm.ArgumentError, "must be an integer"),
        ((x, y), {"workgroups": -1}, lm.ArgumentError, "at least 0"),
        ((x, y), {"workgroups": (1, 1, 2)}, lm.ArgumentError, "along x and y"),
        ((x, y), {"workgroups": (1, 1 << 32)}, lm.ArgumentError, "along an axis"),
    ]:
        with pytest.raises(error, match=message):
            axpy(*arrays, **PLAIN | changes)
    with retargeted(axpy.device, binding_bytes=1024), pytest.raises(lm.OutOfMemoryError, match="x has 4,096 bytes"):
        axpy(x, y, **PLAIN)
    axpy(x[:0], y, **PLAIN | {"workgroups": 0})
    assert_exact(y, np.zeros(1024))


SHARED = "\nvar<workgroup> big: array<array<vec4f, 1 << 10>, 64>; fn touch() { big[0][0] = vec4f(); }\n@compute"


@pytest.mark.parametrize(
    ("old", "new", "line", "pointed", "reason"),
    [
        ("id.x + 64", "idd.x + 64", 8, "idd", "idd"),
        ("  let i = id.x", "\t/* é */ let i = idd.x", 8, None, "idd"),
        ("y[i] += p.a", "x[i] += p.a", 9, None, ""),
        ("f32(p.shift)", "p.shift", 9, None, ""),
        ("}\n}\n", "}\n", 9, None, ""),
        ("(64)", "(64, 64)", 6, "@workgroup_size", "workgroup"),
        ("\n@compute", SHARED, 6, "var<workgroup>", "more than this device's"),
        ("fn main", "fn start", 7, "start", "named main"),
        ("x: array<f32>;", "x: array<f32, 999>;", 3, "array<f32, 999>", "with no length"),
        ("x: array<f32>;", "x: array<f32>", 3, None, "expected ';'"),
        ("@binding(2) ", "", 4, "var<", "needs @group and @binding"),
        ("@binding(2)", "@binding(1)", 4, "@binding", "x has this group and binding"),
        ("a: f32", "a: vec4f", 2, "Params", "struct of plain members"),
        ("a: f32", "@size(64) a: f32", 2, "Params", "struct of plain members"),
        ("storage, read> x: array<f32>", "uniform> x: f32", 3, "var<", "one uniform"),
    ],
)
def test_an_error_points_at_the_users_line(axpy, old, new, line, pointed, reason):
    source = AXPY.replace(old, new)
    with pytest.raises(ShaderError) as caught:
        wgsl_kernel(source, name="mine", device=axpy.device)
    headline, quoted, caret = str(caught.value).split("\n")
    assert headline.startswith(f"mine, line {line}: ")
    assert reason in headline
    assert quoted == f"{line:4} | {source.splitlines()[line - 1]}"
    assert (caught.value.line, caught.value.column) == (line, len(caret) - len("     | "))
    assert caret.endswith("^")
    assert quoted[len(caret) - 1 :].startswith(pointed or "")


@pytest.mark.parametrize(
    "source",
    [
        "",
        AXPY.replace("@compute @workgroup_size(64)", "").replace("@builtin(global_invocation_id) ", ""),
        AXPY.replace("p.a *", "unset *") + "override unset: f32;",
        AXPY.replace("p.a *", "textureLoad(t, vec2(0), 0).x *") + "@group(1) @binding(0) var t: texture_2d<f32>;",
        AXPY.replace("a: f32", "x: f32"),
        AXPY + "\0",
        AXPY + "alias Loop = array<Loop, 2>; var<workgroup> loops: Loop;",
    ],
    ids=["empty", "no-entry", "override", "texture", "same-name", "null", "recursive"],
)
def test_other_unusable_shaders_are_refused(axpy, source):
    with pytest.raises(ShaderError, match=r"^kernel.*: \w"):
        wgsl_kernel(source, device=axpy.device)


def test_it_needs_a_string_and_a_device_with_webgpu():
    with pytest.raises(lm.ArgumentError, match="not bytes"):
        wgsl_kernel(AXPY.encode())
    with pytest.raises(lm.DeviceError, match="cpu does not run WGSL"):
        wgsl_kernel(AXPY, device="cpu")
