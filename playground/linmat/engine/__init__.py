"""Devices, `Array`, and the way of one call from its operands to a backend."""
