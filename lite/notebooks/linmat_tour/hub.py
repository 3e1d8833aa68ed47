"""Notebooks that visitors saved in their browsers import these from here."""

from linmat.models.downloads import address, download, forget

__all__ = ["address", "download", "forget"]
