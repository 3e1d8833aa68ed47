"""Core ML programs: converted and interpreted wherever coremltools installs, and run by Core ML on macOS."""

import gc
import platform
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import linmat as lm
from linmat.backends.coreml import backend, neural_engine

FORMS = ["constant", "oi", "io"]
# The square one would hide a wrong layout from a check of shapes alone.
SIZES = [(3, 5, 7), (4, 4, 4), (1, 1, 1), (1, 48, 20)]
PLACEMENTS = {"ane", "coreml-cpu", "coreml-gpu", "coreml-unknown"}

macos = pytest.mark.skipif(sys.platform != "darwin", reason="Core ML predicts only on macOS")


@pytest.fixture(scope="module")
def ct():
    # Where requirements-dev.txt installs it, its absence is a failure.
    has_wheel = sys.platform == "darwin" or (sys.platform, platform.machine()) == ("linux", "x86_64")
    if not has_wheel or sys.version_info >= (3, 14):
        pytest.skip("coremltools has no wheel for this platform and Python")
    import coremltools

    return coremltools


def operands(batch, in_features, out_features, seed=0):
    """Integers so small that every partial sum is exact in float16, and the answer."""
    rng = np.random.default_rng(seed)
    shapes = (batch, in_features), (out_features, in_features), (out_features,)
    x, weight, bias = (rng.choice([-2, -1, 1, 2], shape).astype(np.float16) for shape in shapes)
    return x, weight, bias, x.astype(np.float64) @ weight.astype(np.float64).T + bias


def arguments(form, weight):
    """The keywords that make a program of this form, and those that its calls need."""
    if form == "constant":
        return {"weight": weight}, {}
    return {"layout": form}, {"weight": weight if form == "oi" else weight.T.copy()}


def assert_equal(result, expected):
    np.testing.assert_array_equal(result, expected.astype(np.float16), strict=True)


def read_back(model):
    """The main function as it was serialised, after all the converter's passes."""
    from coremltools.converters.mil.frontend.milproto.load import load

    spec = model.get_spec()
    return load(spec, spec.specificationVersion, model.weights_dir).functions["main"]


def pointwise_conv(x, weight, strides, pad_type, pad, dilations, groups):
    assert (weight.shape[2:], list(strides), list(pad), groups) == ((1, 1), [1, 1], [0] * 4, 1)
    return np.einsum("nihw,oi->nohw", x, weight[:, :, 0, 0])


OPERATIONS = {
    "add": lambda x, y: x + y,
    "conv": pointwise_conv,
    "matmul": lambda x, y, transpose_x, transpose_y: (x.T if transpose_x else x) @ (y.T if transpose_y else y),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, perm: x.transpose(perm),
}


def interpret(function, inputs):
    assert {name: value.shape for name, value in inputs.items()} == {n: v.shape for n, v in function.inputs.items()}
    values = dict(inputs)
    for op in function.operations:
        (output,) = op.outputs
        if op.op_type == "const":
            values[output.name] = output.val
        else:
            values[output.name] = OPERATIONS[op.op_type](**{key: values[v.name] for key, v in op.inputs.items()})
    return {output.name: values[output.name] for output in function.outputs}


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_a_converted_program_is_the_layer(ct, form, sizes):
    x, weight, bias, expected = operands(*sizes)
    made, called = arguments(form, weight)
    model = neural_engine.convert(*sizes, **made)
    inputs = {"x": x, "bias": bias, **called}

    spec = model.get_spec()
    assert spec.WhichOneof("Type") == "mlProgram"
    assert model.compute_unit == ct.ComputeUnit.CPU_AND_NE
    half = ct.proto.FeatureTypes_pb2.ArrayFeatureType.FLOAT16
    for features, arrays in ((spec.description.input, inputs), (spec.description.output, {"y": expected})):
        found = {each.name: each.type.multiArrayType for each in features}
        assert {name: (tuple(array.shape), array.dataType) for name, array in found.items()} == {
            name: (array.shape, half) for name, array in arrays.items()
        }

    function = read_back(model)
    (product,) = (op for op in function.operations if op.op_type in ("conv", "matmul"))
    if form == "constant":
        assert_equal(product.weight.val, weight[:, :, None, None])
        assert product.x.shape == (1, sizes[1], 1, sizes[0])
    else:
        assert product.y is function.inputs["weight"]
        assert product.transpose_y.val == (form == "oi")
    assert_equal(interpret(function, inputs)["y"], expected)


def test_a_strided_constant_keeps_every_bit(ct):
    weight = np.random.default_rng(0).standard_normal((12, 7)).astype(np.float16)[::2].T
    weight[0, :4] = 65504, 6e-8, -0.0, np.inf
    (product,) = read_back(neural_engine.convert(2, 6, 7, weight=weight)).find_ops(op_type="conv")
    assert product.weight.val.tobytes() == weight.tobytes()


def test_threads_convert_at_once(ct):
    cases = [operands(2, 3, 4, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda case: neural_engine.convert(2, 3, 4, weight=case[1]), cases))
    for model, (x, _, bias, expected) in zip(models, cases, strict=True):
        assert_equal(interpret(read_back(model), {"x": x, "bias": bias})["y"], expected)


@pytest.mark.parametrize(
    ("sizes", "options", "error", "message"),
    [
        ((0, 3, 4), {}, lm.ShapeError, "at least 1"),
        ((2, 3, 4), {"layout": "ii"}, lm.ArgumentError, "layout is 'ii'"),
        ((2, 3, 4), {"weight": np.ones((3, 4), np.float16)}, lm.ShapeError, r"expects \(4, 3\)"),
        ((2, 3, 4), {"weight": np.ones((4, 3), np.float32)}, lm.DTypeError, "takes float16"),
        ((2, 3, 3), {"weight": np.ones((3, 3), np.float16), "layout": "io"}, lm.ArgumentError, "transpose"),
    ],
)
def test_bad_programs_are_refused(sizes, options, error, message):
    with pytest.raises(error, match=message):
        neural_engine.convert(*sizes, **options)


def test_import_leaves_coremltools_alone():
    code = "import sys, linmat.backends.coreml.neural_engine; print('coremltools' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("system", ["linux", "win32", "emscripten"])
def test_other_systems_are_refused(monkeypatch, system):
    monkeypatch.setattr(neural_engine, "sys", SimpleNamespace(platform=system))
    with pytest.raises(lm.DeviceError, match=f"needs macOS, and this is {system}"):
        neural_engine.Program(2, 3, 4)


def test_a_mac_without_coremltools_is_told_the_extra(monkeypatch):
    monkeypatch.setattr(neural_engine, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "coremltools", None)
    with pytest.raises(lm.DeviceError, match=r"\[ane\]"):
        neural_engine.require()


@pytest.fixture
def core_ml(ct, monkeypatch):
    """A Mac on which conversion is real, the interpreter predicts, and the plan is a mock."""
    seen = []

    def predict(model, inputs):
        seen.append({name: weakref.ref(value) for name, value in inputs.items()})
        assert {value.dtype.name for value in inputs.values()} == {"float32"}
        return interpret(read_back(model), inputs)

    load_plan = mock.create_autospec(ct.models.compute_plan.MLComputePlan.load_from_path)
    monkeypatch.setattr(neural_engine, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ct.models.MLModel, "predict", predict)
    monkeypatch.setattr(ct.models.MLModel, "get_compiled_model_path", lambda model: "layer.mlmodelc")
    monkeypatch.setattr(ct.models.compute_plan.MLComputePlan, "load_from_path", load_plan)
    return SimpleNamespace(load_plan=load_plan, seen=seen)


def plan_of(ct, devices):
    """A compute plan from operator names and the class name of each one's device, or None for no answer."""
    plans = ct.models.compute_plan

    def usage(op):
        kind = devices[op.operator_name]
        device = kind and mock.Mock(spec=getattr(ct.models.compute_device, kind))
        return device and plans.MLComputePlanDeviceUsage(device, [device])

    operations = [plans.MLModelStructureProgramOperation({}, name, [], [], None) for name in devices]
    main = plans.MLModelStructureProgramFunction([], plans.MLModelStructureProgramBlock([], operations, ["y"]))
    plan = mock.create_autospec(plans.MLComputePlan, instance=True)
    plan.model_structure = plans.MLModelStructure(None, plans.MLModelStructureProgram({"main": main}), None)
    plan.get_compute_device_usage_for_mlprogram_operation.side_effect = usage
    return plan


ANE, CPU, GPU = "MLNeuralEngineComputeDevice", "MLCPUComputeDevice", "MLGPUComputeDevice"


@pytest.mark.parametrize(
    ("devices", "placement"),
    [
        ({"const": None, "transpose": CPU, "ios16.conv": ANE, "ios16.add": CPU}, "ane"),
        ({"matmul": ANE}, "ane"),
        ({"ios16.matmul": CPU, "ios16.add": ANE}, "coreml-cpu"),
        ({"ios16.conv": GPU, "ios16.add": ANE}, "coreml-gpu"),
        ({"ios16.conv": None, "ios16.add": ANE}, "coreml-unknown"),
        ({"ios16.conv": "MLComputeDevice"}, "coreml-unknown"),
        ({"ios16.add": ANE}, "coreml-unknown"),
    ],
)
def test_placement_is_that_of_the_product(ct, core_ml, devices, placement):
    core_ml.load_plan.return_value = plan_of(ct, devices)
    assert neural_engine.Program(2, 3, 4).placement == placement
    core_ml.load_plan.assert_called_once_with("layer.mlmodelc", ct.ComputeUnit.CPU_AND_NE)


def test_a_program_without_a_plan_still_runs(core_ml):
    core_ml.load_plan.side_effect = RuntimeError("needs macOS 14.4")
    x, weight, bias, expected = operands(2, 3, 4)
    program = neural_engine.Program(2, 3, 4, weight=weight)
    assert program.placement == "coreml-unknown"
    assert_equal(program(x, bias), expected)


def check_calls(form, sizes):
    x, weight, bias, expected = operands(*sizes)
    made, called = arguments(form, weight)
    program = neural_engine.Program(*sizes, **made)
    first = program(x, bias, **called)
    assert_equal(program(np.asfortranarray(-x), **called), bias - expected)
    if called:
        assert_equal(program(x, weight=-called["weight"]), bias - expected)
    assert_equal(first, expected)
    assert program.placement in PLACEMENTS


@pytest.mark.parametrize("form", FORMS)
def test_calls_leave_nothing_to_the_next(core_ml, form):
    check_calls(form, (3, 5, 7))


def test_bad_calls_are_refused(core_ml):
    x, weight, bias, expected = operands(2, 3, 4)
    constant, dynamic = neural_engine.Program(2, 3, 4, weight=weight), neural_engine.Program(2, 3, 4)
    for call, error, message in [
        (lambda: constant(x[:1]), lm.ShapeError, "x has shape"),
        (lambda: constant(x, bias[:1]), lm.ShapeError, "bias has shape"),
        (lambda: constant(x.astype(np.float32)), lm.DTypeError, "x is float32"),
        (lambda: constant(x, bias, weight), lm.ArgumentError, "constant weight"),
        (lambda: dynamic(x, bias), lm.ArgumentError, "needs a weight"),
        (lambda: dynamic(x, bias, weight.T), lm.ShapeError, "weight has shape"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_equal(constant(x, bias), expected)
    assert_equal(dynamic(x, bias, weight), expected)


@pytest.mark.parametrize(
    ("name", "action"), [("convert", "convert"), ("get_compiled_model_path", "load"), ("predict", "run")]
)
def test_core_ml_failures_are_device_errors(ct, core_ml, monkeypatch, name, action):
    monkeypatch.setattr(ct if name == "convert" else ct.models.MLModel, name, mock.Mock(side_effect=Exception("why")))
    x, weight, _, _ = operands(2, 3, 4)
    with pytest.raises(lm.DeviceError, match=f"could not {action} the program: why"):
        neural_engine.Program(2, 3, 4, weight=weight)(x)


@pytest.mark.filterwarnings("ignore:You will not be able to run predict")
def test_a_program_that_does_not_load_gives_core_mls_own_reason(ct, monkeypatch):
    proxy = mock.Mock(side_effect=RuntimeError("Error compiling model: no space left on device"))
    proxy.maximum_supported_specification_version.return_value = 100
    monkeypatch.setattr(ct.models.model, "_MLModelProxy", proxy)
    monkeypatch.setattr(neural_engine, "sys", SimpleNamespace(platform="darwin"))
    with pytest.raises(lm.DeviceError, match=r"could not load the program: Error compiling model: no space.*device$"):
        neural_engine.Program(2, 3, 4)


def test_a_dropped_program_frees_its_files_at_once_and_its_inputs_later(core_ml):
    x, weight, bias, _ = operands(2, 3, 4)
    program = neural_engine.Program(2, 3, 4, weight=weight)
    program(x, bias)
    package = Path(program._model.package_path)
    assert package.exists()
    gc.collect()
    with mock.patch("threading.Timer") as timer:
        del program
    (inputs,) = core_ml.seen
    assert not package.exists()
    assert all(each() is not None for each in inputs.values())
    timer.return_value.start.assert_called_once()
    _, when_due = timer.call_args.args
    when_due()
    assert all(each() is None for each in inputs.values())


@macos
@pytest.mark.parametrize("sizes", [(3, 5, 7), (256, 256, 2048)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_core_ml_predicts(ct, form, sizes):
    check_calls(form, sizes)


@macos
@pytest.mark.parametrize("form", FORMS)
def test_executors_predict(ct, form):
    x, weight, bias, expected = operands(64, 256, 512)
    with (lm.Executor if form == "constant" else lm.DynamicExecutor)("ane") as executor:
        options = {} if form == "constant" else {"layout": form}
        assert_equal(executor.linear(x, weight.T.copy() if form == "io" else weight, bias, **options), expected)
        assert executor.last_call.placement in PLACEMENTS


def test_executors_drive_core_ml(core_ml):
    rng = np.random.default_rng(0)
    x, w, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((2, 3, 8), (4, 8), 4))
    core_ml.load_plan.side_effect = RuntimeError("no plan")
    ex, dyn = lm.Executor("ane"), lm.DynamicExecutor("ane")
    ex.prepare(w, 6)
    dyn.prime(w.T)
    out = np.empty((2, 3, 4), np.float16)
    results = [ex.linear(x, w, b, out=out), dyn.linear(x, w, b), dyn.linear(lm.asarray(x, device="cpu"), bias=b)]
    assert [type(y) for y in results] == [np.ndarray, np.ndarray, lm.Array]
    for y in results:
        assert (y.dtype, y.tolist()) == ("float16", (x @ w.T + b).tolist())
    assert (ex.stats, dyn.stats, len(core_ml.seen)) == ((1, 1, 1), (1, 1, 1), 3)
    assert ex.last_call == dyn.last_call == (False, None, "coreml-unknown")
    assert (ex.linear(x, -w) == -x @ w.T).all()
    assert (dyn.one_hot([2]) == w.T[[2]]).all()
    assert dyn.last_call.placement == "cpu"


@pytest.fixture
def programs(core_ml, monkeypatch):
    """A weak reference to each program that the backend loads."""
    made = []

    def load(*sizes, **form):
        program = neural_engine.Program(*sizes, **form)
        made.append(weakref.ref(program))
        return program

    core_ml.load_plan.side_effect = lambda *_: None
    monkeypatch.setattr(backend, "Program", load)
    return made


def alive(programs):
    gc.collect()
    return [each() is not None for each in programs]


def test_a_constant_weight_has_one_program_for_each_entry(programs):
    x, weight, bias, expected = operands(3, 5, 7)
    executor = lm.Executor("ane", max_entries=2)
    executor.prepare(weight, 3)
    assert_equal(executor.linear(x, lm.asarray(weight, device="cpu"), bias), expected)
    assert_equal(executor.linear(x.reshape(3, 1, 5).tolist(), weight)[:, 0], expected - bias)
    assert alive(programs) == [True]
    assert_equal(executor.linear(x[0], weight, bias), expected[0])
    assert_equal(executor.linear(x[:2], weight, bias), expected[:2])
    assert alive(programs) == [False, True, True]
    assert repr(executor) == "Executor('ane', Stats(compiles=3, cache_hits=2, kernels=2))"
    executor.close()
    assert alive(programs) == [False] * 3


def test_changing_weights_share_the_prepared_programs(core_ml, programs):
    with lm.DynamicExecutor("ane") as executor:
        executor.prepare(4, 4, 4)
        assert (alive(programs), core_ml.seen) == ([True, True], [])
        for seed in range(2):
            x, weight, bias, expected = operands(4, 4, 4, seed)
            assert_equal(executor.linear(x, weight, bias), expected)
            assert_equal(executor.linear(x, weight.T, bias, layout="io"), expected)
        assert (alive(programs), len(core_ml.seen)) == ([True, True], 4)
        with pytest.raises(lm.ShapeError, match="at least 1"):
            executor.linear(x[:0], weight)
        with pytest.raises(lm.ShapeError, match="out has shape"):
            executor.linear(x, weight, out=x[:1])
    assert alive(programs) == [False, False]
    with pytest.raises(lm.DeviceError, match="unknown device"):
        lm.zeros(1, device="ane")


def test_the_backend_gives_core_ml_only_what_a_program_computes(programs):
    device = lm.Device(backend.ADAPTER, "ane")
    x, weight, bias, expected = operands(3, 5, 7)
    x, weight = lm.asarray(x, device=device), lm.asarray(weight, device=device)
    assert_equal(lm.linear(x, weight, bias, activation="relu").numpy(), np.maximum(expected, 0))
    assert_equal(lm.gemm(x, weight.T, expected.astype(np.float16)).numpy(), 2 * expected - bias)
    assert not programs
    assert_equal(lm.linear(x, weight, bias).numpy(), expected)
    assert len(programs) == 1
