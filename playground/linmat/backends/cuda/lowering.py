"""From any spec to the kernels and cuBLASLt calls that do it. Pure: no library is loaded."""

from __future__ import annotations

from collections.abc import Iterator

from ...plan.exact import noted
from ...plan.specs import (
    Attention,
    Dequantize,
    Elementwise,
    Gather,
    Gemm,
    Hadamard,
    Quantize,
    QuantizedGemm,
    QuantizedLayer,
    Reduce,
    Require,
    Rope,
    RowFormula,
    RowOp,
    Scan,
    Scratch,
    Spec,
    TopK,
)
from . import (
    lower_attention,
    lower_base,
    lower_elementwise,
    lower_fwht,
    lower_gather,
    lower_gemm,
    lower_layer,
    lower_quantized,
    lower_reductions,
    lower_rows,
)
from .blas_plan import BlasCall
from .kernel import Kernel
from .tuning import Target


def lower(spec: Spec, target: Target, scratch: Scratch) -> Iterator[Kernel | BlasCall]:
    match spec:
        case Gemm():
            return lower_gemm.gemm(spec, target, scratch)
        case Quantize():
            return lower_quantized.quantize(spec)
        case Dequantize():
            return lower_quantized.dequantize(spec)
        case QuantizedLayer():
            steps = lower_layer.steps(spec, target, scratch)
            return (
                work
                for step in steps
                for work in ([step] if isinstance(step, Kernel) else lower(step, target, scratch))
            )
        case QuantizedGemm():
            return lower_quantized.product(spec, target)
        case Hadamard() if spec.base is not None and lower_base.fits(spec, target):
            return lower_base.hadamard(spec, target, scratch)
        case Hadamard() if spec.base is not None:
            steps = lower_base.in_steps(spec, target, scratch)
            return (work for part in steps for work in lower(part, target, scratch))
        case Hadamard():
            return lower_fwht.hadamard(spec, target, scratch)
        case Require():
            return lower(noted(spec), target, scratch)
        case Attention():
            return lower_attention.attention(spec, target, scratch)
        case Rope():
            return lower_attention.rope(spec)
        case RowOp():
            return lower_rows.rows(spec)
        case Reduce():
            return lower_reductions.reduce(spec, target, scratch)
        case Scan():
            return lower_reductions.scan(spec, target, scratch)
        case TopK():
            return lower_reductions.top_k(spec, scratch)
        case Gather():
            return lower_gather.gather(spec)
        case RowFormula():
            return lower_rows.formula(spec, scratch)
        case Elementwise():
            return lower_elementwise.elementwise(spec, scratch)
