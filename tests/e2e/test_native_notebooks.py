"""The same notebooks in native Jupyter."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from lite import NOTEBOOKS

from . import notebook_values, notebooks
from .every_notebook import ONE_FILE
from .outputs import as_text

# A process of its own, because Playwright may be running an event loop in this one.
EXECUTE = """
import sys, nbclient, nbformat
nbformat.write(nbclient.execute(nbformat.read(sys.stdin, 4), timeout=600), sys.stdout)
"""


def execute(notebook, environment):
    """Run a notebook, and return each code cell's outputs by the cell's id."""
    done = subprocess.run(
        [sys.executable, "-c", EXECUTE],
        input=nbformat.writes(notebook),
        cwd=NOTEBOOKS,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return {cell["id"]: cell["outputs"] for cell in json.loads(done.stdout)["cells"] if "outputs" in cell}


def cell(name, source, *tags):
    return nbformat.v4.new_code_cell(source, id=name, metadata={"tags": list(tags)})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # test_minilm_example.py runs all six blocks on native WebGPU.
    return notebooks.first_block(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def environment(user_environment, model, tmp_path_factory):
    with notebooks.hub(model) as (endpoint, _):
        # The model gets an empty cache, but Mesa keeps the one that holds the other tests' compiled shaders.
        shaders = user_environment.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        cache = str(tmp_path_factory.mktemp("cache"))
        yield {"MESA_SHADER_CACHE_DIR": shaders, **user_environment, "HF_ENDPOINT": endpoint, "XDG_CACHE_HOME": cache}


@pytest.mark.parametrize("name", notebooks.NAMES)
def test_notebook(name, model, environment):
    check, notebook = notebook_values.CHECKS[name], nbformat.read(NOTEBOOKS / name, 4)
    dump = f"__import__('json').dumps({notebook_values.wanted(check)}, default=lambda value: value.tolist())"
    notebook.cells += [cell("kind", "print(device.kind)"), cell("values", f"{notebook_values.FETCH}\nprint({dump})")]
    # The whole suite runs natively anyway, and notebook 7 would run all of it again on a real GPU.
    shown = execute(notebook, {**environment, "PYTEST_ADDOPTS": f"{ONE_FILE} -k awaited"})
    assert as_text(shown["kind"]).strip() in ("webgpu", "metal")
    check(model, *json.loads(as_text(shown["values"])))
    assert [output for outputs in shown.values() for output in outputs if output.get("name") == "stderr"] == []


def test_suite_can_run_again_on_other_targets(environment):
    notebook = nbformat.read(notebooks.RELEASED / "02-conformance.ipynb", 4)
    notebook.cells.append(cell("again", "again = suite.run(targets=['cpu'])"))
    shown = execute(notebook, {**environment, "PYTEST_ADDOPTS": f"{ONE_FILE} -k awaited"})
    first, again = as_text(shown["run"]), as_text(shown["again"])
    assert first.startswith("**✓")
    assert re.search(r"\| webgpu \| [1-9]\d* \| 0 \|", first)
    assert again.startswith("**✓")
    assert "| webgpu" not in again


def test_wgsl_cell_reports_mistakes(environment):
    shader = "@compute @workgroup_size(1)\nfn main() { %s }"
    cells = [
        cell("load", "%load_ext linmat"),
        cell("good", "%%wgsl idle webgpu\n" + shader % ""),
        cell("bad", "%%wgsl idle\n" + shader % "let a = b;", "raises-exception"),
        cell("stale", "idle(workgroups=1)", "raises-exception"),
        cell("lower", "\n\n%%wgsl idle\n\n" + shader % "let a = b;", "raises-exception"),
        cell("unnamed", "%%wgsl\n" + shader % "", "raises-exception"),
        cell("cpu", "%%wgsl idle cpu\n" + shader % "", "raises-exception"),
    ]
    shown = {
        name: as_text(outputs) for name, outputs in execute(nbformat.v4.new_notebook(cells=cells), environment).items()
    }
    assert shown["good"].startswith("<WGSL kernel idle(*, workgroups) on ")
    assert shown["bad"].startswith("ShaderError: idle, line 3: ")
    assert shown["bad"].endswith("   3 | fn main() { let a = b; }\n     |                     ^\n")
    assert "Mend the cell that starts with `%%wgsl idle`" in shown["stale"]
    assert shown["lower"].startswith("ShaderError: idle, line 6: ")
    assert "takes a Python name" in shown["unnamed"]
    assert "cpu does not run WGSL" in shown["cpu"]
