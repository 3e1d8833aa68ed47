"""`Table`: the primed weights of a `DynamicExecutor`, whose rows can be replaced."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.dtypes import DType
from ..core.errors import ArgumentError
from ..engine import gpu_tensors, memory, recording
from ..engine.array import Array, from_bits
from ..engine.call import call
from ..engine.device import Device, resolve
from ..ops import ids
from ..ops.creation import asarray
from ..ops.gather import take
from ..plan.gather import Put
from .parameter import narrowed, read


class Table:
    """While all its values came from the host, it keeps them there too, and can be restored on a lost device."""

    def __init__(self, data: Any, dtype: DType, device: Device) -> None:
        self.device = device
        self._backup: Array | None = None
        if isinstance(data := gpu_tensors.owned(data), Array):
            self._resident = data.astype(dtype)
        else:
            self._backup = asarray(data, dtype, device if device.backend.host_memory else resolve("cpu"))
            self._resident = self._backup.to(device)
        self.shape = self._resident.shape
        self.dtype = dtype

    def on(self, device: Device) -> Array:
        """The table on `device`, which is its own, or the CPU in a browser that cannot block."""
        if self._backup is not None and device is self._backup.device and not self.device.backend.can_block():
            return self._backup
        if memory.backend_of(self._resident).lost and self._backup is not None:
            self._resident = self._backup.to(self.device)
        memory.require_alive(self._resident)
        return self._resident

    def update(self, rows: Any, values: Any) -> None:
        """Sets row `rows[i]` to `values[i]`. Where a row is named twice, the later value wins."""
        if recording.current():
            raise ArgumentError("capture cannot record update_rows. Call it between replays, which will see the rows.")
        table, op = self.on(self.device), Put("update_rows", self.shape)
        named = ids.operand(rows, "update_rows: rows")
        named = named._host_bits() if isinstance(named, Array) else named
        ids.check_range(named, self.shape[0], "update_rows")
        values = gpu_tensors.owned(values)
        from_host = not isinstance(values, Array)
        if from_host:
            bits = narrowed(*read(values, "update_rows: values"), self.dtype)
            values = from_bits(bits, self.dtype, self._backup.device if self._backup is not None else resolve("cpu"))
        op.result_shape([values.shape, named.shape])

        named, values = named.reshape(-1), values.reshape(named.size, self.shape[1])
        distinct, from_end = np.unique(named[::-1], return_index=True)
        if len(distinct) < len(named):
            named, values = distinct, take(values, len(named) - 1 - from_end)
        call(op, (values.to(self.device) if from_host else values, named), table, self.dtype)
        if self._backup is not None and self._backup is not table:
            if from_host:
                call(op, (values, named), self._backup)
            else:
                self._backup = None
