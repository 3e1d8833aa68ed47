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
    """It can be restored on a lost device while all its values came from the host, or while they are a file's."""

    def __init__(self, data: Any, dtype: DType, device: Device) -> None:
        self.device = device
        self._backup: Array | None = None
        data = gpu_tensors.owned(data)
        self._reload = memory.reloader(data) if isinstance(data, Array) and data.dtype is dtype else None
        if isinstance(data, Array):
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
        if memory.backend_of(self._resident).lost:
            self._restore()
        memory.require_alive(self._resident)
        return self._resident

    def _restore(self) -> None:
        if self._backup is not None:
            self._resident = self._backup.to(self.device)
        elif self._reload is not None and (bits := self._reload()) is not None:
            self._resident = from_bits(bits, self.dtype, self.device)

    def update(self, rows: Any, values: Any) -> None:
        """Sets row `rows[i]` to `values[i]`. Where a row is named twice, the later value wins."""
        if recording.current():
            raise ArgumentError("capture cannot record update_rows. Call it between replays, which will see the rows.")
        table, op = self.on(self.device), Put("update_rows", self.shape)
        indices = ids.operand(rows, "update_rows: rows")
        if isinstance(indices, Array):
            indices = indices._host_bits()
        ids.check_range(indices, self.shape[0], "update_rows")
        values = gpu_tensors.owned(values)
        from_host = not isinstance(values, Array)
        if from_host:
            given, source = read(values, "update_rows: values")
            cpu = resolve("cpu") if self._backup is None else self._backup.device
            values = from_bits(narrowed(given, source, self.dtype), self.dtype, cpu)
        op.result_shape([values.shape, indices.shape])

        indices = indices.reshape(-1)
        values = values.reshape(len(indices), self.shape[1])
        distinct, from_end = np.unique(indices[::-1], return_index=True)
        if len(distinct) < len(indices):
            values = take(values, len(indices) - 1 - from_end)
            indices = distinct
        self._reload = None
        call(op, (values.to(self.device) if from_host else values, indices), table, self.dtype)
        if self._backup is not None and self._backup is not table:
            if from_host:
                call(op, (values, indices), self._backup)
            else:
                self._backup = None
