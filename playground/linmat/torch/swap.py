"""`quantize`: swaps a model's `nn.Linear`s, and its embeddings, for quantised modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..core import options
from ..core.errors import ArgumentError, LinmatError, ShapeError
from ..core.formats import PLANES
from ..core.progress import bar
from ..engine import host
from ..engine.array import Array
from ..layers import codes
from ..layers import quantized as layers
from ..layers.quantize import Settings
from ..plan.quantized import QuantizedAffine
from ..rounding import floats, hessian, recipe
from . import batches, kinds, registration, reports, standins
from .calibrate import Job, check_place, module_for, naming, rounded
from .embedding import QuantizedEmbedding
from .quantized import QuantizedLinear


class _Default:
    """An option that was not given, and so follows the recipe. It shows as what it is without calibration."""

    def __init__(self, shown: object) -> None:
        self._shown = shown

    def __repr__(self) -> str:
        return repr(self._shown)


_ROTATE: Any = _Default(False)
_EMBEDDING_BITS: Any = _Default(None)


class _Table(NamedTuple):
    """The modules that hold one embedding's weight."""

    embeddings: list[nn.Module]
    head: nn.Module | None


class _Nearest(NamedTuple):
    """The options of `from_weights`, except that a row's last group may be short."""

    bits: Any
    group_size: Any
    activation_bits: Any
    rotate: Any
    seed: Any

    def operation(self, shape: tuple[int, ...]) -> QuantizedAffine:
        codes.check_matrix("weight", shape)
        format = codes.nearest_format(max(codes.NEAREST_GROUP_SIZES), self.bits, self.group_size)
        return codes.describe(shape, format, self.activation_bits, codes.block_of(self.rotate, shape[1]), None)


_ANY = _Nearest(4, 64, None, False, 0)


def quantize(
    model: nn.Module,
    *,
    bits: int = 4,
    group_size: int | None = 64,
    activation_bits: int | None = None,
    rotate: bool | int | None = _ROTATE,
    seed: int = 0,
    skip: str | Iterable[str] | None = (),
    progress: bool = False,
    calibration: Any = None,
    recipe: str | None = None,
    embedding_bits: int | None = _EMBEDDING_BITS,
    extra_bits: float = 0.38,
    damping: float = hessian.DAMPING,
) -> nn.Module:
    """Replaces each linear layer in `model` with a `QuantizedLinear`, and returns the model. On an error, none is.

    `calibration` holds batches to call the model with: tensors, tuples or dictionaries. With it, or with
    `recipe="best"`, the options are those of `linmat.quantize`. Otherwise the recipe is "nearest", and they are those
    of `linmat.QuantizedLinear.from_weights`.

    Calibration gives the most sensitive layers more than `bits`, while the average, with scales, stays within `bits +
    extra_bits`. `embedding_bits` packs every `nn.Embedding`. If it is not given, the best recipe packs those that are
    tied to an output head, in 8 bits.

    `skip` holds names or glob patterns of modules to leave, with all that is in them. Also left are modules that may
    compute something else, and those whose weight is tied to one that is left: large ones get a warning, and `report`
    lists them all. If `model` is itself an `nn.Linear`, the result is its replacement. A model on the meta device
    becomes a skeleton for `load_state_dict(state, assign=True)`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    >>> [type(module).__name__ for module in lm.torch.quantize(model, calibration=[torch.randn(200, 64)], skip="2")]
    ['QuantizedLinear', 'ReLU', 'Linear']
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"quantize: model is a {type(model).__name__} but must be a torch.nn.Module.")
    is_best = _is_best(recipe, calibration)
    if not isinstance(skip, Iterable | None):
        raise ArgumentError(f"quantize: skip is {skip!r} but must be a name, a glob pattern, or a list of them.")
    patterns = [skip] if isinstance(skip, str) else list(skip or ())
    skipped = _skipped(model, patterns)
    places, tables = _places(model, skipped)
    keeps_embeddings = embedding_bits is None
    if embedding_bits is _EMBEDDING_BITS:
        tables = [table for table in tables if is_best and table.head is not None]
        embedding_bits = 8
    elif embedding_bits is None:
        tables = []
    elif options.integer("quantize", "embedding_bits", embedding_bits) not in PLANES:
        choices = ", ".join(map(str, PLANES))
        raise ArgumentError(f"quantize: embedding_bits is {embedding_bits} but must be None or one of {choices}.")
    olds = {standins.for_layer(module): module for module in _untied_linears(model, places)}
    linears = {linear: places[old][0] for linear, old in olds.items()}
    stacks = {
        (module, name): standins.for_experts(module, name)
        for module in places
        for name in kinds.expert_matrices(module)
    }
    experts = {linear: places[module][0] for (module, _), stack in stacks.items() for linear in stack}
    names = {module: found[0] for module, found in places.items()} | linears | experts
    sources = [*linears, *experts, *(table.embeddings[0] for table in tables)]
    total = sum(module.weight.numel() for module in sources)
    with bar(total, "Quantising", show=progress, unit="weight", unit_scale=True) as shown:
        hollow = [module for module in sources if module.weight.is_meta]
        for module in sources:
            with naming(names[module]):
                # Only a model with no weights at all is a skeleton. Otherwise some were never loaded.
                if len(hollow) < len(sources) or calibration is not None:
                    check_place(module.weight)
        made: dict[nn.Module, nn.Module]
        if is_best and not hollow:
            rotate = None if rotate is _ROTATE else rotate
            settings = Settings.checked(bits, group_size, rotate, activation_bits, damping, seed)
            with _standing_in(model, {linear: old for linear, old in olds.items() if linear is not old}, places):
                made = _best(model, linears, settings, calibration, extra_bits, shown.update)
            made |= _best(model, experts, settings, None, extra_bits, shown.update)
        else:
            rotate = False if rotate is _ROTATE else rotate
            # A skeleton's options give way to those of the state that it loads.
            choice = _ANY if is_best else _Nearest(bits, group_size, activation_bits, rotate, seed)
            _check_all(linears | experts, lambda linear: choice.operation(tuple(linear.weight.shape)))
            made = {
                linear: _nearest(linear, name, choice, shown.update) for linear, name in (linears | experts).items()
            }
        for table in tables:
            made |= _packed(table, names, embedding_bits, seed, shown.update)
    for (module, name), stack in stacks.items():
        standins.put_experts(module, name, [made.pop(linear) for linear in stack])
    for source, new in made.items():
        old = olds.get(source, source)
        standins.inherit(new, old)
        if old is model:
            return new
        for name in places[old]:
            standins.put(model, name, new)
    _turn_off_fused_encoders(model)
    if not isinstance(model, torch.jit.ScriptModule):
        model.register_load_state_dict_pre_hook(_as_tensors)
    if registration.is_possible():
        registration.pretrained().adopt(model, {"bits": int(bits), "group_size": group_size and int(group_size)})
    reports.warn_of_large(model, skipped, keeps_embeddings)
    return model


@contextmanager
def _standing_in(
    model: nn.Module, olds: dict[nn.Module, nn.Module], places: dict[nn.Module, list[str]]
) -> Iterator[None]:
    """Inside, the model calls the stand-ins, so that calibration sees their inputs."""
    named = [(name, linear, old) for linear, old in olds.items() for name in places[old] if name]
    try:
        for name, linear, _ in named:
            standins.put(model, name, linear)
        yield
    finally:
        for name, _, old in named:
            standins.put(model, name, old)


def _as_tensors(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets the model's float modules load what `load_safetensors` gives. Pickles hold this function's name."""
    for key, value in state.items():
        if key.startswith(prefix) and isinstance(value, Array):
            state[key] = host.to_torch(value._host_bits().copy(), value.dtype)
        elif key.startswith(prefix) and isinstance(value, np.ndarray):
            state[key] = torch.from_numpy(value.copy())


def _check_all(linears: dict[nn.Module, str], check: Callable[[nn.Module], object]) -> None:
    """Names every layer that the options do not fit, so that one more try is enough."""
    errors: dict[str, LinmatError] = {}
    for linear, name in linears.items():
        try:
            check(linear)
        except LinmatError as error:
            errors[name] = error
    if errors:
        name, first = next(iter(errors.items()))
        others = f" The options do not fit {len(errors) - 1} more either." if len(errors) > 1 else ""
        is_about_shapes = isinstance(first, ShapeError) or len(errors) == 1
        remedy = f"{others} To leave {'them' if others else 'it'}, pass skip={list(errors)}." if is_about_shapes else ""
        raise type(first)(f"quantize: layer {name!r}: {str(first).removeprefix('quantize: ')}{remedy}")


def _is_best(recipe: str | None, calibration: Any) -> bool:
    if recipe is None:
        return calibration is not None
    if options.one_of("quantize", "recipe", recipe, ("best", "nearest")) == "nearest" and calibration is not None:
        raise ArgumentError('quantize: calibration was given, and recipe="nearest" has no use for it. Leave one out.')
    return recipe == "best"


def _skipped(model: nn.Module, skip: list[str]) -> set[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    left: set[nn.Module] = set()
    for pattern in skip:
        matches = [module for name, module in named if isinstance(pattern, str) and fnmatchcase(name, pattern)]
        if not matches:
            raise ArgumentError(f"quantize: skip has {pattern!r}, which matches no name of model.named_modules().")
        left.update(inner for module in matches for inner in module.modules())
    return left


def _places(model: nn.Module, skipped: set[nn.Module]) -> tuple[dict[nn.Module, list[str]], list[_Table]]:
    """The modules that may be replaced, each with all the names under which the model holds it, and their tables."""
    places: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if module not in skipped and not kinds.is_adapter(name) and kinds.obstacle(module) is None:
            places.setdefault(module, []).append(name)
    holders: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for held in module.parameters(recurse=False):
            holders.setdefault(id(held), []).append(module)
    tables = []
    for modules in holders.values():
        embeddings = [module for module in modules if isinstance(module, nn.Embedding)]
        heads = [module for module in modules if isinstance(module, nn.Linear)]
        if embeddings and len(heads) <= 1 and all(module in places for module in modules):
            tables.append(_Table(embeddings, heads[0] if heads else None))
    return places, tables


def _untied_linears(model: nn.Module, modules: Iterable[nn.Module]) -> list[nn.Linear]:
    """A weight that is tied to another kind of module would stay in memory beside its codes, and differ from them."""
    others = [module for module in model.modules() if not _is_layer(module) or kinds.obstacle(module)]
    tied = {id(held) for module in others for held in module.parameters(recurse=False)}
    return [module for module in modules if _is_layer(module) and id(module.weight) not in tied]


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or kinds.is_conv1d(module)


def _nearest(old: nn.Module, name: str, choice: _Nearest, advance: Callable[[int], object]) -> QuantizedLinear:
    weight, bias = old.weight.detach(), getattr(old, "bias", None)
    if weight.is_meta:
        # One row has the layout of them all.
        weight = torch.zeros(1, weight.shape[1], device="cpu")
        bias = None if bias is None else torch.zeros(1, device="cpu")
    with naming(name):
        values, bias = codes.finite(weight.cpu(), "weight"), None if bias is None else bias.detach().cpu()
        contents = codes.from_weights(choice.operation(values.shape), values, bias, choice.seed)
    new = module_for(layers.QuantizedLinear._on("cpu")._holding(contents), old)
    if old.weight.is_meta:
        new._hollow(len(old.weight))
    advance(old.weight.numel())
    return new


def _best(
    model: nn.Module,
    linears: dict[nn.Linear, str],
    settings: Settings,
    calibration: Any,
    extra_bits: float,
    advance: Callable[[int], object],
) -> dict[nn.Module, nn.Module]:
    if options.finite("quantize", "extra_bits", extra_bits) < 0:
        raise ArgumentError(f"quantize: extra_bits is {extra_bits} but must be at least 0.")
    # Before any long work, and before a weight's NaN could be blamed on the batches.
    _check_all(linears, lambda linear: settings.plan(floats.read(linear.weight, "weight").shape))
    samples = None if calibration is None else batches.read(calibration, model)
    if samples and linears:
        return Job(model, linears, samples, settings, advance).run(extra_bits)
    return {linear: rounded(linears, {linear: settings}, None, advance)[linear] for linear in linears}


def _packed(
    table: _Table, names: dict[nn.Module, str], bits: Any, seed: int, advance: Callable[[int], object]
) -> dict[nn.Module, nn.Module]:
    """Without calibration, which could only speak for the head, and would cost the embedding its accuracy."""
    owner = table.embeddings[0] if table.head is None else table.head
    settings = Settings.checked(bits, recipe.GROUP_SIZE, None, None, hessian.DAMPING, seed)
    with naming(names[owner]):
        settings.plan(tuple(owner.weight.shape))
    if owner.weight.is_meta:
        packed = _nearest(owner, names[owner], _ANY, advance)
    else:
        packed = rounded(names, {owner: settings}, None, advance)[owner]
    made = {} if table.head is None else {table.head: packed}
    for old in table.embeddings:
        made[old] = QuantizedEmbedding(packed, tied=old is not owner, padding_idx=old.padding_idx).train(old.training)
    return made


def _turn_off_fused_encoders(model: nn.Module) -> None:
    """In inference, PyTorch's encoders would read their layers' `weight` for a kernel of their own."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            isinstance(inner, QuantizedLinear) for inner in module.modules()
        ):
            is_stack = isinstance(module, nn.TransformerEncoder)
            setattr(module, "use_nested_tensor" if is_stack else "activation_relu_or_gelu", False)
