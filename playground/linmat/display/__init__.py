"""How linmat's objects look in a notebook. Imported when the first is shown; nothing here uses the network."""

from .heat import heat_map

__all__ = ["heat_map"]
