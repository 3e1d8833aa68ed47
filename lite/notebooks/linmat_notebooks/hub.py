"""Notebooks that visitors saved in their browsers import `download` from here."""

from linmat_tour.hub import download  # type: ignore[import-not-found]

__all__ = ["download"]
