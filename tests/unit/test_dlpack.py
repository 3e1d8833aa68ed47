"""Producers that break DLPack's rules, or follow a later version of them."""

import numpy as np
import pytest

import linmat as lm
from linmat.interop import capsule


class Producer:
    def __init__(self, exported):
        self.exported = exported

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **_):
        return self.exported


def test_a_later_major_version_is_not_read():
    exported = np.ones(2).__dlpack__(max_version=(1, 0))
    capsule._open(exported).version[0] = 2
    with pytest.raises(lm.ArgumentError, match="DLPack 2"):
        lm.from_dlpack(Producer(exported))


def test_a_used_capsule_or_none_at_all_is_refused():
    once = Producer(np.ones(2).__dlpack__())
    assert lm.from_dlpack(once).tolist() == [1, 1]
    for producer in (once, Producer("capsule")):
        with pytest.raises(lm.ArgumentError, match="not yet used"):
            lm.from_dlpack(producer)
