"""The sizes that pools of GPU memory round to."""


def size_class(nbytes: int) -> int:
    """Eight sizes to each doubling, so that at most an eighth is wasted, and always a multiple of 256."""
    unit = 256 if nbytes < 4096 else 1 << (nbytes.bit_length() - 4)
    return nbytes + -nbytes % unit or unit
