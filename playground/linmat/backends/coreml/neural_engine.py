"""One float16 linear layer as a Core ML program. Core ML takes whole programs, and chooses where they run."""

from __future__ import annotations

import shutil
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...core.dtypes import NDArray
from ...core.errors import ArgumentError, DeviceError, DTypeError, ShapeError

# Core ML is reported to let go of a prediction's inputs about a second after it ends.
_LINGER_SECONDS = 5.0

# coremltools keeps the program under construction in global state.
_converting = threading.Lock()


def require() -> None:
    """Raises `DeviceError` unless this is macOS with coremltools."""
    if sys.platform != "darwin":
        raise DeviceError(
            f"device 'ane' is not available: the Neural Engine needs macOS, and this is {sys.platform}. "
            "Use one of lm.devices()."
        )
    _coremltools()


def require_sizes(batch: int, in_features: int, out_features: int) -> None:
    if min(batch, in_features, out_features) < 1:
        raise ShapeError(
            f"ane: Core ML needs sizes of at least 1, but batch, in_features and out_features are "
            f"{batch}, {in_features} and {out_features}."
        )


def convert(
    batch: int, in_features: int, out_features: int, *, weight: NDArray | None = None, layout: str = "oi"
) -> Any:
    """The coremltools model of y = x·weightᵀ + bias. It converts on Linux too, but predicts only on macOS.

    A `weight` given here is [out, in] and becomes a constant. Otherwise the weight is an input, in `layout`.
    """
    shapes = _input_shapes(batch, in_features, out_features, weight, layout)
    ct = _coremltools()
    mil = ct.converters.mil
    mb = mil.Builder

    def with_constant_weight(x: Any, bias: Any) -> Any:
        # Apple's own form of a linear layer for the Neural Engine: a 1×1 convolution of [1, channels, 1, positions].
        assert weight is not None
        image = mb.reshape(x=mb.transpose(x=x, perm=(1, 0)), shape=(1, in_features, 1, batch))
        product = mb.conv(x=image, weight=weight.reshape(out_features, in_features, 1, 1).copy())
        rows = mb.transpose(x=mb.reshape(x=product, shape=(out_features, batch)), perm=(1, 0))
        return mb.add(x=rows, y=bias, name="y")

    def with_input_weight(x: Any, bias: Any, weight: Any) -> Any:
        return mb.add(x=mb.matmul(x=x, y=weight, transpose_y=layout == "oi"), y=bias, name="y")

    target = ct.target.macOS13  # The first with float16 inputs and outputs.
    with _converting, _failures("convert the program"):
        inputs = [mb.TensorSpec(shape, dtype=mil.mil.types.fp16) for shape in shapes.values()]
        build = mb.program(input_specs=inputs, opset_version=target)
        return ct.convert(
            build(with_input_weight if weight is None else with_constant_weight),
            convert_to="mlprogram",
            minimum_deployment_target=target,
            compute_precision=ct.precision.FLOAT16,
            compute_units=ct.ComputeUnit.CPU_AND_NE,
        )


class Program:
    """The program of `convert`, loaded. Threads may share it; their calls take turns."""

    placement: str
    """Where Core ML plans to run the product: "ane", "coreml-cpu", "coreml-gpu" or "coreml-unknown"."""

    def __init__(
        self, batch: int, in_features: int, out_features: int, *, weight: NDArray | None = None, layout: str = "oi"
    ) -> None:
        require()
        shapes = _input_shapes(batch, in_features, out_features, weight, layout)
        self._model = convert(batch, in_features, out_features, weight=weight, layout=layout)
        self._lock = threading.Lock()
        # Core ML drops its inputs later, on a thread without the GIL, and crashes Python if that frees one. So it only
        # sees these, which outlive it. They are float32 because `predict` swaps float16 for a float32 temporary.
        self._inputs = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        weakref.finalize(self, _release, self._model.package_path, self._inputs).atexit = False
        # A model that failed to load only warns. It keeps Core ML's reason, and has no compiled form.
        if refusal := self._model._framework_error:
            raise DeviceError(f"ane: Core ML could not load the program: {refusal}") from refusal
        with _failures("load the program"):
            compiled = self._model.get_compiled_model_path()
        self.placement = _placement(compiled)

    def __call__(self, x: NDArray, bias: NDArray | None = None, weight: NDArray | None = None) -> NDArray:
        """x·weightᵀ + bias as a new float16 array. `weight` is for a program that was made without one."""
        if (weight is None) == ("weight" in self._inputs):
            problem = "needs a weight on every call" if weight is None else "has a constant weight and takes no other"
            raise ArgumentError(f"ane: this program {problem}.")
        given = {name: value for name, value in {"x": x, "bias": bias, "weight": weight}.items() if value is not None}
        for name, value in given.items():
            _check(name, value, self._inputs[name].shape)
        with self._lock, _failures("run the program"):
            for name, buffer in self._inputs.items():
                buffer[...] = given.get(name, 0)
            return np.array(self._model.predict(dict(self._inputs))["y"], np.float16, order="C")


def _coremltools() -> Any:
    try:
        import coremltools
    except ImportError as error:
        raise DeviceError(
            f"device 'ane' is not available: coremltools did not load ({error}). "
            "Install linmat's ane extra: pip install '.[ane]' in its source folder."
        ) from error
    return coremltools


def _input_shapes(
    batch: int, in_features: int, out_features: int, weight: NDArray | None, layout: str
) -> dict[str, tuple[int, ...]]:
    if layout not in ("oi", "io"):
        raise ArgumentError(f'ane: layout is {layout!r}; use "oi" for [out, in] or "io" for [in, out].')
    require_sizes(batch, in_features, out_features)
    shapes: dict[str, tuple[int, ...]] = {"x": (batch, in_features), "bias": (out_features,)}
    if weight is None:
        shapes["weight"] = (out_features, in_features) if layout == "oi" else (in_features, out_features)
    elif layout == "oi":
        _check("weight", weight, (out_features, in_features))
    else:
        raise ArgumentError('ane: a constant weight is [out, in]. Pass its transpose, without layout="io".')
    return shapes


def _check(name: str, value: NDArray, shape: tuple[int, ...]) -> None:
    if value.dtype != np.float16:
        raise DTypeError(f'ane: {name} is {value.dtype}, but the Neural Engine takes float16. Use astype("float16").')
    if value.shape != shape:
        raise ShapeError(f"ane: {name} has shape {value.shape} but the program expects {shape}.")


@contextmanager
def _failures(action: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # coremltools raises plain Exception, among others.
        raise DeviceError(
            f"ane: Core ML could not {action}: {error} (It needs macOS 13 or later, and a version of Python for "
            "which coremltools has a wheel. The devices of lm.devices() need neither.)"
        ) from error


def _placement(compiled_path: str) -> str:
    ct = _coremltools()
    try:
        plan = ct.models.compute_plan.MLComputePlan.load_from_path(compiled_path, ct.ComputeUnit.CPU_AND_NE)
        operations = plan.model_structure.program.functions["main"].block.operations
        # The plan's names carry their operator set, as in "ios16.conv".
        (product,) = (op for op in operations if op.operator_name.rpartition(".")[2] in ("conv", "matmul"))
        device = plan.get_compute_device_usage_for_mlprogram_operation(product).preferred_compute_device
    except Exception:  # Plans came with macOS 14.4 and may leave an operation out. The program runs regardless.
        return "coreml-unknown"
    kinds = ct.models.compute_device
    names = {
        kinds.MLNeuralEngineComputeDevice: "ane",
        kinds.MLCPUComputeDevice: "coreml-cpu",
        kinds.MLGPUComputeDevice: "coreml-gpu",
    }
    return next((name for kind, name in names.items() if isinstance(device, kind)), "coreml-unknown")


def _release(package_path: str, inputs: dict[str, NDArray]) -> None:
    # coremltools would keep every program's weights on disk until Python exits.
    shutil.rmtree(package_path, ignore_errors=True)
    timer = threading.Timer(_LINGER_SECONDS, inputs.clear)
    timer.daemon = True
    timer.start()
