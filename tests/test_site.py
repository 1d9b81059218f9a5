"""The manual's site, in headless Chromium. CI only builds it, with `make docs`."""

import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.test_browser import CHROMIUM, PHONE, browser  # noqa: F401

ROOT = Path(__file__).parents[1]
ADDRESS = "http://manual.test"  # Playwright answers for it. From file:, the search could not fetch its excerpts.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
    pytest.mark.xdist_group("browser"),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    build = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "sphinx", "-M", "html", ROOT, build, "-c", ROOT / "docs", "-qW"], check=True)
    return build / "html"


@pytest.fixture
def page(browser, site):  # noqa: F811
    """A phone that is handed the site's files. The test fails if a page throws, or asks for anything else."""
    page, faults = browser.new_page(base_url=ADDRESS, offline=True, **PHONE), []
    page.route(f"{ADDRESS}/**", lambda route: route.fulfill(path=site / urlsplit(route.request.url).path[1:]))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(ADDRESS) or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def test_the_menu_leads_to_a_study_and_its_results(site, page):
    page.goto("/index.html")
    page.locator(".primary-toggle:visible").click()
    page.locator("dialog[open]").get_by_text("Training recipes").click()
    results = page.get_by_role("link", name="results.csv").get_attribute("href")
    stored = ROOT / "experiments/recipes/results/results.csv"
    assert (site / "experiments/recipes" / results).read_bytes() == stored.read_bytes()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_a_search_finds_a_method_with_its_shapes(page):
    page.goto("/search.html?q=token_losses")
    page.get_by_role("link", name="moe.Transformer.token_losses").click()
    assert "'batch seq'" in page.locator("[id='moe.Transformer.token_losses']").inner_text()
    assert page.locator("[id='moe.Transformer.checked_inputs']").count() == 0
