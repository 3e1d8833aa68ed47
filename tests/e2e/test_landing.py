"""The landing page."""

import json
import re
import zipfile

import pytest
from lite import NOTEBOOKS, OUTPUT, manual, pages
from lite.commands import BuildError
from lite.serve import notebook_url
from playwright.sync_api import expect

from . import browser, servers

PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
ADAPTER = "GPU.prototype.requestAdapter = async () => ({ info: %s });"


@pytest.fixture(scope="module")
def site(playwright):
    # No test here runs a cell, and without its loader the kernel costs nothing.
    with servers.site(host=servers.Host(replaced={servers.LOADER: None})) as url:
        yield url


def land(page, site):
    page.goto(f"{site}/")
    page.wait_for_selector("#webgpu:not([data-state=checking])")


@pytest.mark.parametrize(
    ("script", "state", "words"),
    [
        (ADAPTER % "{ vendor: 'acme', description: '<b>G1</b>' }", "hardware", r"ready\. Adapter: acme <b>G1</b>"),
        (ADAPTER % "{ vendor: 'acme', isFallbackAdapter: true }", "software", r"only in software\. Adapter: acme"),
        (servers.NO_ADAPTER, "none", "no WebGPU adapter.*on the CPU"),
        ("GPU.prototype.requestAdapter = () => Promise.reject(new Error())", "none", "no WebGPU adapter"),
        ("delete Navigator.prototype.gpu", "none", "has no WebGPU.*on the CPU"),
        ("Object.defineProperty(window, 'isSecureContext', { value: false })", "none", "HTTPS"),
    ],
    ids=["hardware", "software", "no-adapter", "refused", "no-api", "plain-http"],
)
def test_says_what_webgpu_there_is(chromium, site, script, state, words):
    with browser.visitor(chromium) as tab:
        tab.page.add_init_script(script)
        land(tab.page, site)
        panel = tab.page.locator("#webgpu")
        assert panel.get_attribute("data-state") == state
        assert re.search(words, panel.inner_text(), re.DOTALL)
        advice = tab.page.get_by_text("How to get WebGPU")
        assert advice.is_visible() == (state != "hardware")
        if advice.is_visible():
            advice.click()
            assert all(name in panel.inner_text() for name in ("Chrome", "Edge", "Firefox", "Safari"))


def test_is_one_file_in_light_and_dark(chromium):
    def brightness(page, part):
        colour = page.evaluate(f"getComputedStyle(document.body).{part}")
        return sum(map(int, re.findall(r"\d+", colour))) / 3

    host = servers.Host()
    with servers.site(host=host) as site, browser.visitor(chromium) as tab:
        land(tab.page, site)
        assert tab.page.locator("#webgpu").get_attribute("data-state") in ("software", "hardware")
        assert brightness(tab.page, "backgroundColor") > 200 > 60 > brightness(tab.page, "color")
        tab.page.emulate_media(color_scheme="dark")
        assert brightness(tab.page, "color") > 200 > 60 > brightness(tab.page, "backgroundColor")
        assert (host.sent, tab.outside_requests) == ([""], [])


def test_links_to_every_notebook_and_works_on_a_phone(chromium, site):
    notebooks = sorted(NOTEBOOKS.glob("*.ipynb"))
    with browser.visitor(chromium, color_scheme="dark", **PHONE) as tab:
        page = tab.page
        page.add_init_script(servers.NO_ADAPTER)
        land(page, site)
        page.get_by_text("How to get WebGPU").tap()
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        links = page.locator("#notebooks a")
        addresses = links.evaluate_all("links => links.map((link) => link.href)")
        assert addresses == [notebook_url(site, notebook.name) for notebook in notebooks]
        assert page.locator("a").first.evaluate("link => link.href") == notebook_url(site, pages.FEATURED)
        title = links.last.locator("h3").inner_text()
        links.last.tap()
        assert tab.wait_for_notebook() == notebooks[-1].name
        expect(page.locator(".jp-Notebook h1").first).to_contain_text(title, timeout=browser.HANG * 1000)
        tab.wait_until("jupyterapp.shell.currentWidget.node.clientWidth > 300")
        tab.wait_until("document.body.dataset.jpThemeLight === 'false'")


def test_links_to_the_manual_the_source_and_where_to_report(chromium, site):
    with browser.visitor(chromium, **PHONE) as tab:
        page = tab.page
        land(page, site)
        links = page.locator("nav a").evaluate_all("links => links.map((link) => [link.text, link.href])")
        assert dict(links) == manual.links(site)
        page.get_by_role("link", name="Documentation").tap()
        page.get_by_role("link", name="docs/help.md").first.tap()
        expect(page.locator("h1")).to_have_text("Help")
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_links_lead_to_the_repository_that_is_built(monkeypatch):
    monkeypatch.delenv("LINMAT_REPOSITORY", raising=False)
    monkeypatch.setenv("GITHUB_SERVER_URL", "https://forge.example")
    monkeypatch.setenv("GITHUB_REPOSITORY", "owner/linmat")
    page = pages.landing_page(sorted(NOTEBOOKS.glob("*.ipynb")))
    assert '<a href="https://forge.example/owner/linmat">Source</a>' in page
    assert '<a href="https://forge.example/owner/linmat/issues">Report a problem</a>' in page


@pytest.mark.parametrize("notebook", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_links_to_published_help_and_explains_sized(site, notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    code, prose = ("".join(str(cell) for cell in cells if cell["cell_type"] == kind) for kind in ("code", "markdown"))
    assert "tour.sized" in prose or "tour.sized" not in code
    links = re.findall(r"\]\(\.\./\.\./docs/(\w+)\.md#?([\w-]*)\)", prose)
    assert {("help", ""), ("help", "source"), ("help", "reporting-a-problem")} <= set(links)
    for name, anchor in links:
        published = (OUTPUT / "docs" / f"{name}.html").read_text(encoding="utf-8")
        assert f'id="{anchor}' in published


def test_source_archive_holds_what_pip_needs(site):
    with zipfile.ZipFile(OUTPUT / manual.SOURCE_ARCHIVE) as archive:
        names = {name.removeprefix("linmat/") for name in archive.namelist()}
    assert {"pyproject.toml", "setup.py", "README.md", "LICENSE", "playground/linmat/__init__.py"} <= names


def notebook_with(folder, *texts):
    cells = [{"cell_type": "code", "source": ["# A comment"]}]
    cells += [{"cell_type": "markdown", "source": text.splitlines(keepends=True)} for text in texts]
    path = folder / "a & b.ipynb"
    path.write_text(json.dumps({"cells": cells}))
    return path


def test_entry_is_the_first_heading_and_paragraph_as_plain_text(tmp_path):
    notebook = notebook_with(tmp_path, "# Is `a<b`?", "See **this**\nand [that](x.html) <i>.\n\nSecond.", "# Later")
    (entry,) = re.findall("<li>(.*)</li>", pages.landing_page([notebook]))
    assert entry == (
        '<a href="lab/index.html?path=a%20%26%20b.ipynb"><h3>Is a&lt;b?</h3>'
        '<p class="soft">See this and that &lt;i&gt;.</p></a>'
    )


def test_notebook_without_a_heading_stops_the_build(tmp_path):
    with pytest.raises(BuildError, match=r"a & b\.ipynb needs a heading"):
        pages.landing_page([notebook_with(tmp_path, "Only words.")])
