"""From any spec to the kernels that do it. Pure: no device is needed."""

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
    lower_rope,
    lower_row_formula,
    lower_rows,
)
from .kernel import Kernel
from .target import Target


def lower(spec: Spec, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    match spec:
        case Gemm():
            return lower_gemm.gemm(spec, target, scratch)
        case Quantize():
            return lower_quantized.quantize(spec, target, scratch)
        case Dequantize():
            return lower_quantized.dequantize(spec, target, scratch)
        case QuantizedLayer():
            return (
                kernel
                for step in lower_layer.steps(spec, target, scratch)
                for kernel in ([step] if isinstance(step, Kernel) else lower(step, target, scratch))
            )
        case QuantizedGemm():
            return lower_quantized.product(spec, target, scratch)
        case Hadamard() if spec.base is not None and lower_base.fits(spec, target):
            return lower_base.hadamard(spec, target, scratch)
        case Hadamard() if spec.base is not None:
            steps = lower_base.in_steps(spec, target, scratch)
            return (kernel for part in steps for kernel in lower(part, target, scratch))
        case Hadamard():
            return lower_fwht.hadamard(spec, target, scratch)
        case Require():
            return lower(noted(spec), target, scratch)
        case Attention():
            return lower_attention.attention(spec, target, scratch)
        case Rope():
            return lower_rope.rope(spec, target, scratch)
        case RowOp():
            return lower_rows.rows(spec, target, scratch)
        case Reduce():
            return lower_reductions.reduce(spec, target, scratch)
        case Scan():
            return lower_reductions.scan(spec, target, scratch)
        case TopK():
            return lower_reductions.top_k(spec, target, scratch)
        case Gather():
            return lower_gather.gather(spec, target)
        case RowFormula():
            return lower_row_formula.formula(spec, target, scratch)
        case Elementwise():
            return lower_elementwise.elementwise(spec, target, scratch)
