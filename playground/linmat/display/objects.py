"""The HTML of devices, arrays, layers and profiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.dtypes import decode
from ..core.errors import DeviceError, OutOfMemoryError
from ..engine import memory, recording
from . import heat
from .markup import Html, bar, card, duration, note, size, table, tag

if TYPE_CHECKING:
    from ..engine.array import Array
    from ..engine.device import Device
    from ..engine.profiling import Profile
    from ..layers.linear import Linear
    from ..layers.quantized import QuantizedLinear

_MAX_KERNELS = 30


def devices(listed: Sequence[Device]) -> Html:
    rows = [
        (tag("code", each.name), each.description + " (software)" * each.is_software, ", ".join(each.dtypes))
        for each in listed
    ]
    parts = [table(("Device", "Description", "Dtypes"), rows, prose=(1, 2))]
    if any(each.is_software for each in listed):
        parts.append(
            note("A software adapter runs shaders on the CPU: its results are right, but it is far slower than a GPU.")
        )
    return tag("div", *parts, class_="linmat linmat-devices", style="overflow-x:auto")


def array(x: Array) -> Html:
    return card("array", "Array", f"shape {x.shape}, {x.dtype}, {size(x.nbytes)} on {x.device}", *_values(x))


def _values(x: Array) -> list[Html]:
    if recording.current():
        return [note("It has no values while a function is being captured.")]
    if not memory.backend_of(x).can_block():
        way = tag("code", "lm.display.heat_map(await a.numpy_async())")
        return [note("This browser cannot wait for the GPU here. To see the values: ", way)]
    try:
        return heat.drawn(x[heat.sample(x.shape)].numpy(), x.shape)
    except (DeviceError, OutOfMemoryError) as error:
        return [note(f"The values cannot be read: {error}")]


def linear(layer: Linear) -> Html:
    shape = layer.out_features, layer.in_features
    facts = {
        "Dtype": layer.dtype,
        "Bias": "no" if layer._bias is None else "yes",
        "Activation": layer.activation or "none",
        "Parameters": f"{layer.parameter_count:,}",
        "Size": size(layer.parameter_count * layer.dtype.itemsize),
    }
    sampled = decode(layer._weight.bits[heat.sample(shape)], layer.dtype)
    return _layer(layer, facts, heat.drawn(sampled, shape))


def quantized(layer: QuantizedLinear) -> Html:
    shape, block = (layer.out_features, layer.in_features), layer._op.block
    facts = {
        "Weights": f"{layer.bits} bits",
        "Scales": f"one per {layer.group_size or 'row'}",
        "Inputs": f"{layer.activation_bits} bits" if layer.activation_bits else "not rounded",
        "Rotation": f"blocks of {block}" if block else "none",
        "Bias": "no" if layer._parameters[2] is None else "yes",
        "Activation": layer.activation or "none",
        "Size": size(layer.nbytes),
    }
    if recording.current():  # Undoing a rotation is a call with its result on the host.
        return _layer(layer, facts, [])
    rows, columns = heat.sample(shape)[:2] if layer.out_features else (slice(None), slice(None))
    return _layer(layer, facts, heat.drawn(layer._dequantized(rows)[:, columns], shape))


def _layer(layer: Linear | QuantizedLinear, facts: dict[str, str], weight: list[Html]) -> Html:
    summary = f"{layer.in_features} → {layer.out_features} on {layer.device}"
    caption = [note("Weight, [out, in]")] if weight else []
    return card("layer", type(layer).__name__, summary, table([*facts], [[*facts.values()]]), *caption, *weight)


def profile(record: Profile) -> Html:
    groups: dict[tuple[str, str, str], list[int | None]] = {}
    for call in record.calls:
        groups.setdefault((call.op, call.kernel, call.device.name), []).append(call.device_ns)
    totals = {key: sum(filter(None, times)) for key, times in groups.items()}
    whole = sum(totals.values())
    rows = []
    for key in sorted(groups, key=lambda key: -totals[key])[:_MAX_KERNELS]:
        share = totals[key] / (whole or 1)
        is_timed = None not in groups[key]
        time = duration(totals[key] / 1e9) if is_timed else "unknown"
        share_bar = bar(share, f"{share:.0%}") if is_timed else ""
        rows.append((*key, f"{len(groups[key]):,}", time, share_bar))
    header = ("Operation", "Kernel", "Device", "Calls", "Device time", "Share")
    parts = [table(header, rows, numbers=(3, 4, 5), prose=(1,))] if rows else []
    if len(groups) > len(rows):
        parts.append(note(f"{len(groups) - len(rows)} quicker kernels are left out."))
    count = len(record.calls)
    moved = f"{size(record.bytes_uploaded)} uploaded, {size(record.bytes_downloaded)} downloaded"
    return card("profile", "Profile", f"{count:,} call{'s' * (count != 1)}, {moved}", *parts)
