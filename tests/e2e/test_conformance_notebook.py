"""The conformance suite inside the site's kernel, by way of its notebook."""

from . import browser, notebooks

NOTEBOOK = "07-check-this-device.ipynb"
TARGETS = ["cpu", "webgpu", "webgpu-default-limits"]

# Nearly all the time goes to compiling shaders, which Chromium does not share between devices. On the software adapter
# these files would compile nearly the same ones for both WebGPU targets, so they take only the stricter.
FILES = """any_width arranging arrays embedding exact_transforms fuse gguf_devices hadamard indices moving operators
programs quantize rope rows scalars scans_and_top_k take"""
SAME_SHADERS = " or ".join(f"test_{name}.py" for name in FILES.split())
SELECTION = f"not (({SAME_SHADERS}) and [webgpu and not default-limits)"


def test_suite_passes_on_every_target(chromium):
    with browser.visit(chromium, NOTEBOOK) as lab:
        settings = {"LINMAT_REQUIRE_DEVICES": ",".join(TARGETS), "PYTEST_ADDOPTS": f"-k '{SELECTION}'"}
        lab.run(f"import os; os.environ.update({settings})")
        notebooks.type_in(lab, "run", "tour.sized(device, gpu=True, otherwise=False)", "True")
        lab.run_all_cells()
        summary = lab.results(timeout=1800)["run"]

        assert summary.startswith("**✓"), summary
        counts = lab.value("report.counts")
        assert all(counts[target]["passed"] > 0 for target in TARGETS)
        assert sum(sum(count.values()) for count in counts.values()) == lab.value("report.total")
        assert lab.value("report.options") == []
        assert lab.outside_requests == []
