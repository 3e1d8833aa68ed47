"""The conformance suite inside the site's kernel, by way of its notebook."""

from . import browser, notebooks

NOTEBOOK = "07-check-this-device.ipynb"
TARGETS = ["cpu", "webgpu", "webgpu-default-limits"]


def test_suite_passes_on_every_target(playwright, chromium):
    # Nearly all the time goes to compiling shaders, on one core for each browser. So two browsers take half each.
    half = "test_shader_variants or test_products"
    with (
        browser.chromium(playwright) as other,
        browser.visit(chromium, NOTEBOOK) as first,
        browser.visit(other, NOTEBOOK) as second,
    ):
        for lab, selection in ((first, half), (second, f"not ({half})")):
            settings = {"LINMAT_REQUIRE_DEVICES": ",".join(TARGETS), "PYTEST_ADDOPTS": f"-k '{selection}'"}
            lab.run(f"import os; os.environ.update({settings})")
            notebooks.type_in(lab, "run", "tour.sized(device, gpu=True, otherwise=False)", "True")
            lab.run_all_cells()
        summaries = [lab.results(timeout=1800)["run"] for lab in (first, second)]

        assert all(summary.startswith("**✓") for summary in summaries), "\n\n".join(summaries)
        for lab in (first, second):
            counts = lab.value("report.counts")
            assert all(counts[target]["passed"] > 0 for target in TARGETS)
            assert sum(sum(count.values()) for count in counts.values()) == lab.value("report.total")
            assert lab.value("report.options") == []
            assert lab.outside_requests == []
