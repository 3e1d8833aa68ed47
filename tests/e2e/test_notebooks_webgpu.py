"""The notebooks in a browser with WebGPU and JSPI."""

import pytest

from . import notebooks
from .every_notebook import EveryNotebook


@pytest.fixture(scope="module")
def tab(chromium):
    with notebooks.visit(chromium, "", "webgpu", True, notebooks.model_folder()) as tab:
        yield tab


class TestWithWebGpu(EveryNotebook):
    pass


def test_a_real_gpu_is_named_safely_and_gets_large_work(tab):
    tab.open("01-start-here.ipynb")
    tab.lab.run("""
import linmat as lm, linmat_tour as tour
from unittest import mock
gpu = next(each for each in lm.devices() if each.kind == "webgpu")
disguise = mock.patch.multiple(gpu, is_software=False, description="<b>Fast</b> & co")
disguise.start()
""")
    try:
        assert "Running on your GPU. <b>Fast</b> & co." in tab.rerun("device")
        assert tab.value("tour.sized(device, gpu=2048, otherwise=256), tour.label(device)") == [2048, "your GPU"]
    finally:
        tab.lab.run("disguise.stop()")
