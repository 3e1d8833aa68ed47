"""Each way to install linmat gives a package that works, far from the checkout."""

import json
import subprocess
import sys

import pytest
from lite import ROOT

USE = """
import json
import linmat as lm

results = {"file": lm.__file__}
for device in ("cpu", "webgpu"):
    x = lm.asarray([[1, 2, 3, 4]], dtype="float32", device=device)
    y = lm.linear(x, [[1, 0, 1, 0], [0, -1, 0, -1]], [10, 1], activation="relu")
    results[device] = {
        "description": y.device.description,
        "linear": y.numpy().tolist(),
        "matmul": (x @ x.T).numpy().tolist(),
        "fwht": lm.fwht(x).numpy().tolist(),
    }
print(json.dumps(results))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the checkout as it stands, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("repository") / "linmat.git"
    run("git", "init", "--bare", folder)
    git = ["git", f"--git-dir={folder}", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=test@invalid"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-verify", "--no-gpg-sign", "--message=Snapshot", cwd=ROOT)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_on_cpu_and_webgpu(source, repository, tmp_path, user_environment):
    clone, venv = tmp_path / "clone", tmp_path / "venv"
    run("git", "clone", repository, clone)
    pip = [sys.executable, "-m", "pip"]
    if source == "wheel":
        # This goes by way of the source archive, so it also shows that the archive is whole.
        run(sys.executable, "-m", "build", "--no-isolation", cwd=clone)
        (target,) = (clone / "dist").glob("*.whl")
    else:
        # pip clones it and then does what `pip install .` does, in an environment with a fresh copy of the compiler.
        target = f"git+{repository.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", venv / "bin" / "python", "install", "--no-compile", target, cwd=clone, env=user_environment)
    clone.rename(tmp_path / "gone")

    # An empty PATH leaves no compiler or CUDA tool within reach.
    away = {"cwd": venv, "env": {**user_environment, "PATH": ""}}
    results = json.loads(run(venv / "bin" / "python", "-c", USE, **away).stdout)
    info = run(venv / "bin" / "linmat", "info", **away)

    assert results["file"].startswith(str(venv))
    assert results["cpu"]["description"] != results["webgpu"]["description"]
    assert results["cpu"]["description"].endswith(" kernels")
    for device in ("cpu", "webgpu"):
        assert results[device].pop("description") in info.stdout
        assert results[device] == {"linear": [[14, 0]], "matmul": [[30]], "fwht": [[5, -1, -2, 0]]}
    assert info.stderr == ""
