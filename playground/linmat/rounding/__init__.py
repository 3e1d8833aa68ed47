"""Calibration and rounding: floats in, codes out. docs/rotation.md explains the recipe."""
