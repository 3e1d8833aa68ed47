"""Drive the site in Firefox and WebKit. Playwright needs its own builds of those, so this goes through WebDriver."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
from lite import FIRST_NOTEBOOK
from lite.serve import notebook_url
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from tools import firefox as installed

from . import browser, servers

# Playwright takes an expression, or a function to call.
EVALUATE = "const found = (0, eval)(arguments[0]); return typeof found === 'function' ? found(arguments[1]) : found;"

LONGEST_CELL = 1800

FIREFOX_PREFERENCES = {
    # On Linux, WebGPU is off unless asked for, and software adapters are on a blocklist.
    "dom.webgpu.enabled": True,
    "gfx.webgpu.ignore-blocklist": True,
    # geckodriver turns off the rest of the background networking.
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}


class Page:
    """The part of Playwright's page that `browser.Lab` needs to run cells."""

    def __init__(self, driver):
        self.driver = driver

    def evaluate(self, script, argument=None):
        return self.driver.execute_script(EVALUATE, script, argument)

    def wait_for_function(self, script, timeout, polling):
        holds = f"Boolean((found => typeof found === 'function' ? found() : found)({script}))"
        WebDriverWait(self.driver, timeout / 1000, max(polling / 1000, 0.5)).until(lambda _: self.evaluate(holds))


class Lab(browser.Lab):
    def run_all_cells(self):
        self.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")

    def press_stop(self):
        self.page.evaluate("void jupyterapp.commands.execute('notebook:interrupt-kernel')")


@contextlib.contextmanager
def firefox(proxy):
    path, geckodriver = installed.find_firefox() or pytest.skip(installed.MISSING)
    options = webdriver.FirefoxOptions()
    options.binary_location = path
    options.add_argument("-headless")
    options.proxy = _proxy_settings(proxy)
    for name, value in FIREFOX_PREFERENCES.items():
        options.set_preference(name, value)
    # A release ignores that preference without this.
    service = webdriver.FirefoxService(geckodriver, env=os.environ | {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"})
    with webdriver.Firefox(options, service) as driver:
        yield driver


@contextlib.contextmanager
def webkit(proxy):
    """WebKitGTK's MiniBrowser. It has no headless mode, so it gets a virtual screen."""
    if sys.platform != "linux":
        pytest.skip("WebKitGTK is for Linux")
    options = webdriver.WebKitGTKOptions()
    options.proxy = _proxy_settings(proxy)
    options.set_capability("browserName", "MiniBrowser")
    with _screen() as display, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        environment = {"PATH": os.environ["PATH"], "HOME": home, "DISPLAY": display, "NO_AT_BRIDGE": "1"}
        # Without a GPU, compositing would draw every frame through software OpenGL.
        environment["WEBKIT_DISABLE_COMPOSITING_MODE"] = "1"
        service = webdriver.WebKitGTKService(shutil.which("WebKitWebDriver"), env=environment)
        with webdriver.WebKitGTK(options, service) as driver:
            yield driver


@contextlib.contextmanager
def _screen():
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "1280x900x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield f":{server.stdout.readline().strip()}"
        finally:
            server.terminate()


@contextlib.contextmanager
def visit(start, notebook=FIRST_NOTEBOOK, *, prelude="", host=None):
    """Open a notebook in a new `firefox` or `webkit` that is cut off from all but loopback, and wait for its kernel."""
    with servers.site(prelude, host) as site, servers.dead_end() as (proxy, asked), start(proxy) as driver:
        driver.command_executor.client_config.timeout = LONGEST_CELL
        driver.set_script_timeout(LONGEST_CELL)
        driver.set_window_size(1280, 900)
        driver.get(notebook_url(site, notebook))
        lab = Lab(Page(driver), asked)
        lab.wait_for_kernel()
        yield lab


def _proxy_settings(url):
    address = url.removeprefix("http://")
    settings = {"proxyType": "manual", "httpProxy": address, "sslProxy": address, "noProxy": ["127.0.0.1"]}
    return webdriver.Proxy(settings)
