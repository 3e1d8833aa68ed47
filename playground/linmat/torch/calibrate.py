"""The recipe of `linmat.quantize` over a whole model, with the statistics of only a few layers in memory at a time."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from torch import Tensor, nn

from ..core.errors import ArgumentError, DeviceError, LinmatError
from ..core.formats import BlockFormat, padded
from ..layers import quantized as layers
from ..layers.quantize import Settings, layer_in
from ..rounding import budget, floats, hessian, recipe
from ..rounding.calibration import Calibration, moments
from . import blocks, sensitivity
from .batches import Batch, evaluating
from .blocks import Stack
from .quantized import QuantizedLinear

Group = list[nn.Linear]
"""Layers that read the same input, and so share its statistics, gains and rotation."""

_LEAST_PASS_BYTES = 1 << 26


@contextmanager
def naming(name: str, hint: bool = True) -> Iterator[None]:
    """Says which layer an error is about."""
    try:
        yield
    except LinmatError as error:
        remedy = f" To leave it, pass skip=[{name!r}]." if hint else ""
        raise type(error)(f"quantize: layer {name!r}: {str(error).removeprefix('quantize: ')}{remedy}") from None


def check_place(weight: Tensor) -> None:
    if not (weight.is_cpu or weight.is_cuda):
        raise DeviceError(f"its weight is on {weight.device}, and must be on the CPU or CUDA.")


def module_for(layer: layers.QuantizedLinear, old: nn.Module) -> QuantizedLinear:
    new = QuantizedLinear(layer, device=old.weight.device, dtype=old.weight.dtype)
    new.train(old.training)
    return new


def _device_of(module: nn.Module) -> str:
    return f"cuda:{module.weight.device.index}" if module.weight.is_cuda else "cpu"


def rounded(
    names: Mapping[nn.Module, str],
    settings: Mapping[nn.Module, Settings],
    calibration: Calibration | None,
    advance: Callable[[int], object],
) -> dict[nn.Module, QuantizedLinear]:
    """The replacements of one group: the modules in `settings`."""
    weights = {}
    for module in settings:
        with naming(names[module]):
            weights[module] = floats.read(module.weight, "weight")
    leader, shared = next(iter(settings.items()))
    matrix = None if calibration is None else hessian.regularised(moments(calibration), shared.damping)
    plan, device = shared.plan(weights[leader].shape), floats.working_device(_device_of(leader))
    basis = recipe.basis_for(list(weights.values()), matrix, plan, device)
    del matrix
    made = {}
    for module, weight in weights.items():
        bias = getattr(module, "bias", None)
        with naming(names[module]):
            bias = None if bias is None else floats.read(bias, "bias")
            layer = layer_in(basis, weight, bias, settings[module], advance, None, "cpu")
        made[module] = module_for(layer, module)
    return made


class Job:
    """One model's calibration. Each layer sees what the float model gives it, and the model stays as it is."""

    def __init__(
        self,
        model: nn.Module,
        names: Mapping[nn.Linear, str],
        batches: Sequence[Batch],
        settings: Settings,
        advance: Callable[[int], object],
    ) -> None:
        self._model, self._names, self._batches, self._advance = model, names, batches, advance
        self._settings = dict.fromkeys(names, settings)
        self._made: dict[nn.Module, QuantizedLinear] = {}
        self._unreached: list[str] = []

    def run(self, extra_bits: float) -> dict[nn.Module, QuantizedLinear]:
        with evaluating(self._model):
            groups, calls, stacks = blocks.trace(self._model, self._names, self._batches[0])
            self._share_bits(stacks, extra_bits)
            for stack in stacks:
                self._block_by_block(stack, groups)
            for some in self._passes([group for group in groups if group[0] not in self._made]):
                self._whole_model(some, calls)
        if len(self._unreached) == len(self._names):
            raise ArgumentError("quantize: calibration has no rows that reach any of the layers.")
        if self._unreached:
            warnings.warn(
                f"quantize: no calibration batch reaches {len(self._unreached)} of the layers, such as "
                f"{self._unreached[0]!r}. They are rounded without calibration.",
                stacklevel=4,
            )
        for old, new in self._made.items():
            new.train(old.training)
        return self._made

    def _share_bits(self, stacks: Sequence[Stack], extra_bits: float) -> None:
        """The blocks have a budget of their own, so that their size does not depend on that of an output head."""
        stacked = [block for stack in stacks for block in stack.blocks]
        inside = {module for block in stacked for module in block.modules()}
        pools = [[linear for linear in self._names if (linear in inside) == wanted] for wanted in (True, False)]
        spares = [sum(self._spare(linear, extra_bits) for linear in pool) for pool in pools]
        settings = next(iter(self._settings.values()))
        affordable = [
            linear
            for pool, spare in zip(pools, spares, strict=True)
            for linear in pool
            if linear.weight.numel() <= spare
        ]
        if settings.bits == 8 or not affordable:
            return
        costs = sensitivity.costs(self._model, affordable, stacked, self._batches, settings.seed)
        for pool, spare in zip(pools, spares, strict=True):
            sizes = [linear.out_features * padded(linear.in_features) for linear in pool]
            chosen = budget.shared_out([costs.get(linear, 0.0) for linear in pool], sizes, settings.bits, spare)
            for linear, bits in zip(pool, chosen, strict=True):
                self._settings[linear] = settings._replace(bits=bits)

    def _spare(self, linear: nn.Linear, extra_bits: float) -> float:
        """What is left of a layer's extra bits after its padding, float16 scales and gains, and float32 bias."""
        settings, rows, width = self._settings[linear], linear.out_features, linear.in_features
        groups = BlockFormat(settings.bits, settings.group_size).groups(width)
        row_bits = settings.bits * (padded(width) - width) + 16 * groups + 32 * (linear.bias is not None)
        return float(rows * (extra_bits * width - row_bits) - 16 * width)

    def _block_by_block(self, stack: Stack, groups: Sequence[Group]) -> None:
        if stack.record(self._model, self._batches):
            for index, block in enumerate(stack.blocks):
                inside = set(block.modules())
                own = [group for group in groups if inside.issuperset(group) and group[0] not in self._made]
                self._calibrate(own, partial(stack.advance, index))
        stack.release()

    def _passes(self, groups: Sequence[Group]) -> Iterator[list[Group]]:
        """As many groups at a time as keep the statistics within an eighth of the model's memory."""
        limit = max(sum(parameter.nbytes for parameter in self._model.parameters()) // 8, _LEAST_PASS_BYTES)
        some: list[Group] = []
        for group in groups:
            if some and sum(2 * each[0].in_features ** 2 for each in (*some, group)) > limit:
                yield some
                some = []
            some.append(group)
        if some:
            yield some

    def _whole_model(self, groups: Sequence[Group], calls: Counter[nn.Module]) -> None:
        def run(index: int) -> None:
            with suppress(blocks.Stop):
                self._batches[index].through(self._model)

        # Groups are in the order of their calls, so nothing is wanted after the last, unless some come again.
        self._calibrate(groups, run, groups[-1][0] if all(calls[group[0]] == 1 for group in groups) else None)

    def _calibrate(self, groups: Sequence[Group], run: Callable[[int], None], last: nn.Linear | None = None) -> None:
        """`run` sends the batch with that index through these layers. It is stopped at the `last`."""
        gathered = {group[0]: Calibration(group[0].in_features, device=_device_of(group[0])) for group in groups}

        def watch(batch: Batch, linear: nn.Linear, x: Tensor) -> None:
            with naming(self._names[linear], hint=False):
                gathered[linear].add(batch.samples(x))
            if linear is last:
                raise blocks.Stop

        for index, batch in enumerate(self._batches):
            with blocks.watching({linear: partial(watch, batch, linear) for linear in gathered}):
                run(index)
        for group in groups:
            calibration = gathered.pop(group[0])
            if not calibration.rows:
                self._unreached += [self._names[linear] for linear in group]
            settings = {linear: self._settings[linear] for linear in group}
            self._made |= rounded(self._names, settings, calibration if calibration.rows else None, self._advance)
