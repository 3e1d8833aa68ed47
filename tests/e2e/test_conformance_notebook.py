"""The conformance suite inside the site's kernel, by way of its notebook."""

from . import browser, notebooks

NOTEBOOK = "07-check-this-device.ipynb"
TARGETS = ["cpu", "webgpu", "webgpu-default-limits"]

# Nearly all the time goes to compiling shaders, which Chromium does not share between devices. So most files take only
# the stricter WebGPU target here, and the other in Firefox. These depend on what the adapter offers, or have only that.
FILES = "custom_shaders limits products properties quantized recovery runtime sequences tuning"
ON_BOTH = " or ".join(f"test_{name}.py" for name in FILES.split())
SELECTION = f"{ON_BOTH} or default-limits or not [webgpu"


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
