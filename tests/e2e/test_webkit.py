"""The site in Safari's engine. WebKitGTK has neither WebGPU nor JSPI."""

from . import cells, webdriver


def test_first_notebook_and_the_quick_check_run_on_the_cpu(built_site):
    with webdriver.visit(webdriver.webkit) as lab:
        lab.run_all_cells()
        assert "this notebook runs on the CPU. wasm32, WebAssembly SIMD kernels" in lab.results()["device"]
        assert lab.value("await y.numpy_async()") == [[0, 4, 3, 0], [0, 13, 9, 5]]
        report = lab.run("from linmat_tour import checks; print(checks.bug_report(await checks.quick_check(device)))")
        assert "Quick check on cpu: 6 of 6 passed" in report
        assert "JSPI: False" in report
        cells.check_that_stop_interrupts(lab, "await asyncio.sleep(999)")
        assert lab.outside_requests == []
