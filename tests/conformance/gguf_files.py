"""Small GGUF files, written without the gguf package, which the browser lacks."""

import struct


def text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


def gguf_bytes(tensors, keys=(), version=3):
    """`tensors` holds (name, type number, shape, data), and `keys` holds (name, type number, encoded value)."""
    header, data = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)), b""
    for name, kind, value in keys:
        header += text(name) + struct.pack("<I", kind) + value
    for name, kind, shape, blocks in tensors:
        data += bytes(-len(data) % 32)
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(data))
        data += blocks
    return header + bytes(-len(header) % 32) + data
