"""Finding a model's stacks of blocks, so that calibration can run one block at a time over all batches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import ShapeError
from .batches import Batch, leaves


class Stop(BaseException):
    """Ends a forward pass that has given what was wanted. No model's `except Exception` catches it."""


@contextmanager
def forwards(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Inside, each module calls its replacement in place of its own `forward`."""
    before = {module: vars(module).get("forward") for module in replacements}
    try:
        for module, replacement in replacements.items():
            vars(module)["forward"] = replacement
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            if own is not None:
                vars(module)["forward"] = own


@contextmanager
def watching(watchers: Mapping[nn.Module, Callable[[Tensor], None]]) -> Iterator[None]:
    """Inside, each linear's watcher sees its input."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        watchers[module](args[0] if args else next(iter(kwargs.values())))

    with ExitStack() as stack:
        for module in watchers:
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


class Trace(NamedTuple):
    """What one batch shows of a model."""

    groups: list[list[nn.Linear]]
    """All the linears, in the order of their calls. Those of one group read the same input."""
    calls: Counter[nn.Module]
    stacks: list[Stack]


def trace(model: nn.Module, names: Mapping[nn.Linear, str], batch: Batch) -> Trace:
    runs: list[list[nn.Linear]] = []
    calls: Counter[nn.Module] = Counter()
    # The last few inputs, with a copy each, since a model may change a tensor in place between two layers.
    recent: list[tuple[Tensor, Tensor, list[nn.Linear]]] = []

    def watch(linear: nn.Linear, x: Tensor) -> None:
        if isinstance(x, Tensor) and x.shape[-1:] != (linear.in_features,):
            raise ShapeError(
                f"quantize: calibration batch {batch.number} reaches layer {names[linear]!r} with shape "
                f"{tuple(x.shape)}, but its last axis must be the layer's {linear.in_features} input features."
            )
        calls[linear] += 1
        run = next((run for seen, values, run in recent if seen is x and torch.equal(values, x)), None)
        if run is None:
            runs.append(run := [])
            recent[:] = [*recent[-2:], (x, torch.clone(x), run)]
        run.append(linear)

    candidates = [Stack(blocks) for blocks in _candidates(model, names)]
    with watching({linear: partial(watch, linear) for linear in names}), ExitStack() as stack:
        for candidate in candidates:
            stack.enter_context(candidate.observed())
        batch.through(model)
    once = [[linear for linear in run if calls[linear] == 1] for run in runs]
    groups = [group for group in once if group] + [[linear] for linear in names if calls[linear] != 1]
    stacks = [candidate for candidate in candidates if candidate.replays(model, batch, names, calls)]
    return Trace(groups, calls, stacks)


def _candidates(module: nn.Module, linears: Collection[nn.Module]) -> Iterator[list[nn.Module]]:
    """The outermost lists of modules of one class that have some of the linears inside."""
    children = list(module.children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(module) == len(children) > 1
    if is_list and len({type(child) for child in children}) == 1 and not isinstance(children[0], nn.Linear):
        if any(inner in linears for inner in module.modules()):
            yield children
        return
    for child in children:
        yield from _candidates(child, linears)


def _hidden(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


class Stack:
    """Blocks of which each takes the output of the one before as its first argument.

    Their other arguments, such as masks and positions, are recorded in a pass in which the blocks compute nothing.
    """

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self.blocks = list(blocks)
        self._outputs = 0
        """The length of the tuple that a block returns, or 0 for a tensor."""
        self._last: Any = None
        self._states: list[Tensor] = []
        """For each batch, the input of the next block."""
        self._arguments: list[list[tuple[tuple[Any, ...], dict[str, Any]]]] = []

    @contextmanager
    def observed(self) -> Iterator[None]:
        """Notes what the last block gives in a real pass."""

        def hook(module: nn.Module, args: Any, output: Any) -> None:
            self._outputs = len(output) if isinstance(output, tuple | list) else 0
            self._last = hidden.clone() if isinstance(hidden := _hidden(output), Tensor) else None

        with self.blocks[-1].register_forward_hook(hook):
            yield

    def replays(
        self, model: nn.Module, batch: Batch, linears: Collection[nn.Linear], calls: Counter[nn.Module]
    ) -> bool:
        """Whether block by block gives what the real pass gave, with the same `calls` of the linears inside."""
        expected, self._last = self._last, None
        inside = Counter(inner for block in self.blocks for inner in block.modules() if inner in linears)
        if expected is None or max(inside.values()) > 1 or not self.record(model, [batch]):
            return False
        replayed: Counter[nn.Module] = Counter()
        counters = {linear: partial(lambda linear, _: replayed.update([linear]), linear) for linear in inside}
        try:
            with watching(counters):
                for index in range(len(self.blocks)):
                    self.advance(index, 0)
            close = bool((self._states[0] - expected).float().norm() <= 1e-3 * expected.float().norm())
        except Exception:  # The blocks need more from one another than the first argument.
            return False
        return close and all(replayed[linear] == calls[linear] for linear in inside)

    def record(self, model: nn.Module, batches: Sequence[Batch]) -> bool:
        """Gets ready to `advance` from the first block. False if the model does not treat the blocks as a chain."""
        self._states, self._arguments = [], []
        return all(self._record(model, batch) for batch in batches)

    def _record(self, model: nn.Module, batch: Batch) -> bool:
        found: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        states: list[Tensor] = []

        def note(index: int, *args: Any, **kwargs: Any) -> Any:
            if index != len(found) or not args or not isinstance(args[0], Tensor):
                raise Stop
            # Any other object may be a cache, which would grow with each batch.
            plain = all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves((args, kwargs)))
            if not plain or (states and args[0] is not states[0]):
                raise Stop
            states[:] = [args[0]]
            found.append((args[1:], kwargs))
            if len(found) == len(self.blocks):
                raise Stop
            return (args[0], *[None] * (self._outputs - 1)) if self._outputs else args[0]

        # An exception means that the model reads more of a block's result. A real fault shows in a real pass.
        stand_ins = {block: partial(note, index) for index, block in enumerate(self.blocks)}
        with forwards(stand_ins), suppress(Stop, Exception):
            batch.through(model)
        # A copy, since a block may work in place, and the first one's input may be the user's own tensor.
        self._states += [state.clone() for state in states]
        self._arguments.append(found)
        return len(found) == len(self.blocks)

    def advance(self, index: int, batch: int) -> None:
        """Runs block `index` on the recorded batch with this number."""
        args, kwargs = self._arguments[batch][index]
        state = self._states[batch]
        output = _hidden(self.blocks[index].forward(state, *args, **kwargs))
        # In place, since long-lived tensors among the short-lived ones would fragment the heap.
        if (output.shape, output.dtype, output.device) == (state.shape, state.dtype, state.device):
            state.copy_(output)
        else:
            self._states[batch] = output

    def release(self) -> None:
        self._states, self._arguments = [], []
