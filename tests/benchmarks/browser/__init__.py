"""linmat in Pyodide beside the other WebGPU libraries, in one browser."""
