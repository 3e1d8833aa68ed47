"""Wheels for other machines, built on this one."""

import json
import shutil
import zipfile

import pytest
from lite import downloads
from packaging.utils import parse_wheel_filename
from tools import wheels

from . import browser, servers

# How each system's libraries begin, and how they name 64-bit Arm.
ARM_HEADERS = {
    "linux-arm64": (b"\x7fELF", b"\x03\x00\xb7\x00"),
    "macos-arm64": (b"\xcf\xfa\xed\xfe", b"\x0c\x00\x00\x01"),
    "windows-arm64": (b"MZ", b"PE\x00\x00\x64\xaa"),
}

# Pyodide's own distribution has these, so a JupyterLite site has them too.
DISTRIBUTION = ("micropip", "packaging", "numpy", "jinja2", "markupsafe", "tqdm")

WORKER = """
import { loadPyodide } from "./pyodide.mjs";
onmessage = async ({ data: [packages, code] }) => {
  try {
    const pyodide = await loadPyodide();
    await pyodide.loadPackage(packages.map((name) => new URL(name, location).href));
    postMessage(await pyodide.runPythonAsync(code));
  } catch (error) {
    postMessage(JSON.stringify(String(error)));
  }
};
"""

ASK = """(message) => new Promise((resolve) => {
    const worker = new Worker("worker.mjs", { type: "module" });
    worker.onmessage = ({ data }) => resolve(data);
    worker.postMessage(message);
})"""

USE = """
import json, micropip
await micropip.install(ADDRESS)
import linmat as lm
await lm.init()
results = [await lm.fwht(lm.asarray([1, 2, 3, 4], "float32", kind)).numpy_async() for kind in ("cpu", "webgpu")]
json.dumps([lm.zeros(1, device="cpu").device.description, *(values.tolist() for values in results)])
"""


@pytest.mark.parametrize("platform", ARM_HEADERS)
def test_a_wheel_holds_its_platforms_kernels(platform, tmp_path):
    wheel = wheels.build(platform, tmp_path)
    (tag,) = parse_wheel_filename(wheel.name)[3]
    assert (tag.interpreter, tag.abi, tag.platform) == ("py3", "none", wheels.PLATFORMS[platform][1])
    with zipfile.ZipFile(wheel) as archive:
        (library,) = (archive.read(name) for name in archive.namelist() if "/native/cpu/lib/" in name)
    start, machine = ARM_HEADERS[platform]
    assert library.startswith(start)
    assert machine in library[:512]
    assert b"neon_float" in library


def test_the_pyodide_wheel_needs_nothing_of_our_site(chromium, tmp_path):
    root = shutil.copytree(downloads.runtime(), tmp_path / "site")
    others = [wheel for wheel in downloads.wheels() if wheel.name.partition("-")[0] in DISTRIBUTION]
    for wheel in others:
        shutil.copy(wheel, root)
    ours = wheels.build("pyodide", root)
    (root / "worker.mjs").write_text(WORKER)
    (root / "index.html").write_text("<!doctype html>")

    with servers.site(host=servers.Host(root)) as site, browser.visitor(chromium) as lab:
        lab.page.goto(f"{site}/index.html")
        code = USE.replace("ADDRESS", repr(f"{site}/{ours.name}"))
        answer = json.loads(lab.page.evaluate(ASK, [[wheel.name for wheel in others], code]))
        assert answer == ["wasm32, WebAssembly SIMD kernels", [5, -1, -2, 0], [5, -1, -2, 0]]
        assert lab.outside_requests == []
