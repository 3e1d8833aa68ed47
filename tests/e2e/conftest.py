import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from lite.build import build
from playwright.sync_api import sync_playwright

from . import browser, servers
from .minilm import Reference


@pytest.fixture(scope="package")
def built_site():
    build()


# Package scope: Playwright keeps an event loop running in this thread, which would break asyncio.run in other tests.
@pytest.fixture(scope="package")
def playwright(built_site):
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="package")
def chromium(playwright):
    with browser.chromium(playwright) as chromium:
        yield chromium


@pytest.fixture(scope="package")
def model_file():
    return Path(hf_hub_download(servers.REPOSITORY, servers.MODEL_FILE))


@pytest.fixture(scope="package")
def minilm(model_file):
    return Reference.from_file(model_file)


@pytest.fixture(scope="package")
def hub(model_file):
    with servers.hub(model_file) as url:
        yield url


@pytest.fixture(scope="session")
def user_environment():
    """This process's environment, less what would steer linmat or show Python the checkout."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LINMAT_", "PYTHONPATH"))}
