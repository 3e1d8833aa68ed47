"""Ways in from other tools: DLPack, Dask and IPython."""
