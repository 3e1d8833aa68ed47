"""`quantize`: swaps a model's `nn.Linear`s, and its embeddings, for quantised modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from ..core import options
from ..core.errors import ArgumentError
from ..core.formats import PLANES
from ..core.progress import bar
from ..layers import quantized as layers
from ..layers.quantize import Settings
from ..rounding import floats, hessian, recipe
from . import batches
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


def quantize(
    model: nn.Module,
    *,
    bits: int = 4,
    group_size: int | None = 64,
    activation_bits: int | None = None,
    rotate: bool | int | None = _ROTATE,
    seed: int = 0,
    skip: str | Iterable[str] = (),
    progress: bool = False,
    calibration: Any = None,
    recipe: str | None = None,
    embedding_bits: int | None = _EMBEDDING_BITS,
    extra_bits: float = 0.38,
    damping: float = hessian.DAMPING,
) -> nn.Module:
    """Replaces each `nn.Linear` in `model` with a `QuantizedLinear`, and returns the model. On an error, none is.

    `calibration` holds batches to call the model with: tensors, tuples or dictionaries. With it, or with
    `recipe="best"`, the options are those of `linmat.quantize`. Otherwise the recipe is "nearest", and they are those
    of `linmat.QuantizedLinear.from_weights`.

    Calibration gives the most sensitive layers more than `bits`, while the average, with scales, stays within `bits +
    extra_bits`. `embedding_bits` packs every `nn.Embedding`. If it is not given, the best recipe packs those that are
    tied to an output head, in 8 bits.

    `skip` holds names or glob patterns of modules to leave, with all that is in them. Also left are subclasses, modules
    with hooks, and those whose weight is tied to one that is left. If `model` is itself an `nn.Linear`, the result is
    its replacement.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    >>> [type(module).__name__ for module in lm.torch.quantize(model, calibration=[torch.randn(200, 64)], skip="2")]
    ['QuantizedLinear', 'ReLU', 'Linear']
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"quantize: model is a {type(model).__name__} but must be a torch.nn.Module.")
    is_best = _is_best(recipe, calibration)
    places, tables = _places(model, [skip] if isinstance(skip, str) else list(skip))
    if embedding_bits is _EMBEDDING_BITS:
        tables = [table for table in tables if is_best and table.head is not None]
        embedding_bits = 8
    elif embedding_bits is None:
        tables = []
    elif options.integer("quantize", "embedding_bits", embedding_bits) not in PLANES:
        choices = ", ".join(map(str, PLANES))
        raise ArgumentError(f"quantize: embedding_bits is {embedding_bits} but must be None or one of {choices}.")
    names = {module: found[0] for module, found in places.items()}
    linears = {module: names[module] for module in _untied_linears(model, places)}
    sources = [*linears, *(table.embeddings[0] for table in tables)]
    total = sum(module.weight.numel() for module in sources)
    with bar(total, "Quantising", show=progress, unit="weight", unit_scale=True) as shown:
        for module in sources:
            with naming(names[module]):
                check_place(module.weight)
        made: dict[nn.Module, nn.Module]
        if is_best:
            rotate = None if rotate is _ROTATE else rotate
            settings = Settings.checked(bits, group_size, rotate, activation_bits, damping, seed)
            made = _best(model, linears, settings, calibration, extra_bits, shown.update)
        else:
            rotate = False if rotate is _ROTATE else rotate
            given = dict(bits=bits, group_size=group_size, activation_bits=activation_bits, rotate=rotate, seed=seed)
            made = {linear: _nearest(linear, name, given, shown.update) for linear, name in linears.items()}
        for table in tables:
            made |= _packed(table, names, embedding_bits, seed, shown.update)
    if model in made:
        return made[model]
    for old, new in made.items():
        for name in places[old]:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, new)
    _turn_off_fused_encoders(model)
    return model


def _is_best(recipe: str | None, calibration: Any) -> bool:
    if recipe is None:
        return calibration is not None
    if options.one_of("quantize", "recipe", recipe, ("best", "nearest")) == "nearest" and calibration is not None:
        raise ArgumentError('quantize: calibration was given, and recipe="nearest" has no use for it. Leave one out.')
    return recipe == "best"


def _places(model: nn.Module, skip: list[str]) -> tuple[dict[nn.Module, list[str]], list[_Table]]:
    """The modules that may be replaced, each with all the names under which the model holds it, and their tables."""
    named = list(model.named_modules(remove_duplicate=False))
    left: set[nn.Module] = set()
    for pattern in skip:
        matches = [module for name, module in named if isinstance(pattern, str) and fnmatchcase(name, pattern)]
        if not matches:
            raise ArgumentError(f"quantize: skip has {pattern!r}, which matches no name of model.named_modules().")
        left.update(inner for module in matches for inner in module.modules())
    places: dict[nn.Module, list[str]] = {}
    for name, module in named:
        if module not in left and (_is_plain(module, nn.Linear) or _is_plain(module, nn.Embedding)):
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
    others = [module for module in model.modules() if not _is_plain(module, nn.Linear)]
    tied = {id(held) for module in others for held in module.parameters(recurse=False)}
    return [module for module in modules if isinstance(module, nn.Linear) and id(module.weight) not in tied]


def _is_plain(module: nn.Module, kind: type) -> bool:
    """Whether its call is known to be that of `kind` and nothing else. `MultiheadAttention.out_proj` is a subclass."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    is_changed = any(hooks) or "forward" in vars(module) or getattr(module, "max_norm", None) is not None
    return type(module) is kind and not is_changed


def _nearest(old: nn.Module, name: str, given: dict[str, Any], advance: Callable[[int], object]) -> QuantizedLinear:
    with naming(name):
        bias = None if old.bias is None else old.bias.detach().cpu()
        layer = layers.QuantizedLinear.from_weights(old.weight.detach().cpu(), bias, **given, device="cpu")
    advance(old.weight.numel())
    return module_for(layer, old)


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
    for linear, name in linears.items():
        with naming(name):
            settings.plan(floats.read(linear.weight, "weight").shape)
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
