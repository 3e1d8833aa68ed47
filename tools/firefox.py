"""Find Firefox and its WebDriver for the tests, or get them from conda-forge."""

from __future__ import annotations

import os
import shutil

from .environment import VENV, run
from .system import SetupError

REQUIRE = "LINMAT_REQUIRE_FIREFOX"
MISSING = "there is no Firefox with geckodriver on PATH, and no micromamba to get them"

_PREFIX = VENV / "firefox"


def find_firefox() -> tuple[str, str] | None:
    """The browser and geckodriver. None if either is missing, unless they are required."""
    # conda-forge's own `firefox` is a script, which geckodriver does not take for a browser.
    path = os.pathsep.join([str(_PREFIX / "bin" / "FirefoxApp"), str(_PREFIX / "bin"), *os.get_exec_path()])
    browser, driver = (shutil.which(name, path=path) for name in ("firefox", "geckodriver"))
    if browser and driver:
        return browser, driver
    if os.environ.get(REQUIRE):
        raise SetupError(f"{REQUIRE} is set, but {MISSING}.")
    return None


def add_firefox() -> None:
    """Prefers conda-forge's to the system's, which is often too old for WebGPU and JSPI."""
    if not (_PREFIX / "bin" / "geckodriver").exists() and shutil.which("micromamba"):
        shutil.rmtree(_PREFIX, ignore_errors=True)
        options = ["--yes", "--quiet", f"--prefix={_PREFIX}", "--override-channels", "--channel=conda-forge"]
        run(["micromamba", "create", *options, "firefox>=157", "geckodriver"], "Installing Firefox from conda-forge")
    if find_firefox() is None:
        print(f"The tests in Firefox will be skipped: {MISSING}.")
