"""Every error derives from `LinmatError` and from the built-in that a NumPy user would catch."""


class LinmatError(Exception):
    """Base of all of linmat's errors."""


class ShapeError(LinmatError, ValueError):
    """Shapes or axes do not fit the operation."""


class ArgumentError(LinmatError, ValueError):
    """An argument has a value that the operation does not take."""


class IndexingError(ArgumentError, IndexError):
    """An index is out of range, or is not a basic one."""


class FuseError(ArgumentError):
    """A function given to `fuse` does something that one kernel cannot."""


class DTypeError(LinmatError, TypeError):
    """A dtype is unknown, unfit for the operation, or missing on the device."""


class DeviceError(LinmatError, RuntimeError):
    """A device is missing, or cannot do what was asked."""


class DeviceLostError(DeviceError):
    """The device stopped working and its arrays are gone. The next call opens it anew."""


class ExportError(DeviceError, BufferError):
    """An array cannot be shared as a DLPack consumer asked. The protocol wants a `BufferError` for that."""


class OutOfMemoryError(LinmatError, MemoryError):
    """An array does not fit in the device's memory, or in one of its buffers."""


class DownloadError(LinmatError, OSError):
    """A model's file could not be fetched."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of Python's frames, which say nothing about the network.
        return [f"DownloadError: {self}"]


class FormatError(LinmatError, ValueError):
    """A file or a saved state is damaged, or is of a kind that linmat does not read."""
