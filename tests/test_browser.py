"""The routing page and the reports, in headless Chromium. Every page is a file."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
from flax import nnx

import moe
from moe import cli
from moe.data.tokenizer import train_bpe
from moe.study import figures
from tests.study.test_ladders import LADDER, sweep, trainer  # noqa: F401
from tests.training.small import FIXTURES

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
    pytest.mark.xdist_group("browser"),
]

HOSTILE = "</script><img src=x onerror=alert(1)>"
TEXTS = {
    "русский.txt": "Съешь ещё этих мягких булок",
    "عربي.txt": "السَّلَامُ عليكم ورحمة الله",
    "中文.txt": "混合专家模型把每个词元送到专家那里",
    "<b>emoji.txt": f"👍🏽 👨\u200d👩\u200d👧 {HOSTILE}",
}
SEQ_LEN = 31
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", *offline])


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails if the page throws, logs an error or asks for anything else."""
    pages, faults = [], []

    def opened(path, **device):
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(path.as_uri()) or faults.append(request.url))
        page.goto(path.as_uri())
        return page

    yield opened
    for page in pages:
        page.close()
    assert faults == []


def inspected(folder, tokenizer, **options):
    """Returns the page, the inspection and the model."""
    for name, text in TEXTS.items():
        (folder / name).write_text(text)
    layer = functools.partial(moe.MoE, d_hidden=8, num_experts=64, top_k=2, count_padding=False, **options)
    model = moe.Transformer(384, 8, 2, 2, moe=layer, rngs=nnx.Rngs(0))
    found = moe.inspect(model, [folder / name for name in TEXTS], tokenizer=tokenizer, seq_len=SEQ_LEN)
    found.save(folder / "routing.html")
    return folder / "routing.html", found, model


@pytest.fixture(scope="module")
def in_bytes(tmp_path_factory):
    return inspected(tmp_path_factory.mktemp("bytes"), "bytes", null_experts=32, capacity_factor=1.0)


@pytest.fixture(scope="module")
def in_bpe(tmp_path_factory):
    tokenizer = train_bpe(list(TEXTS.values()), 0, 290)
    return inspected(tmp_path_factory.mktemp("bpe"), tokenizer, router=moe.ExpertChoiceRouter, capacity_factor=1.0)


def style_of(elements, name):
    return elements.evaluate_all("(all, name) => all.map(one => getComputedStyle(one).getPropertyValue(name))", name)


def gates_of_every_token(page):
    """Walks through the text with the keyboard. Returns the lines that each step shows."""
    return page.locator("#text").evaluate("""text => Array.from(text.querySelectorAll("span"), () => {
        text.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowRight" }));
        return Array.from(document.querySelectorAll("#gates div"), line => line.textContent);
    })""")


def assert_fits_and_has_its_pictures(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    widths = page.locator("img:visible").evaluate_all("all => all.map(one => one.naturalWidth)")
    assert min(widths) > 0


@pytest.mark.parametrize(("case", "start"), [("in_bytes", "↵\n"), ("in_bpe", "<|endoftext|>")])
def test_the_text_reads_as_it_was_written(visit, request, case, start):
    path, found, _ = request.getfixturevalue(case)
    page = visit(path, **PHONE)
    assert page.text_content("#text") == "".join(name + start + text for name, text in TEXTS.items())
    cells = page.locator("#text span")
    for character in ("لَ", "👍🏽", "👨\u200d👩\u200d👧"):
        assert any(character in cell for cell in cells.all_text_contents())
    assert set(style_of(cells, "text-decoration-line")) == {"none"}
    assert cells.evaluate_all("all => all.every(one => one.getBoundingClientRect().width > 0)")
    assert_fits_and_has_its_pictures(page)

    # Every token can be reached, and the marks stand on the characters whose tokens have them.
    steps = gates_of_every_token(page)
    lines = [line for step in steps for line in step]
    assert len(lines) == found.seen.sum()
    counts = [sum(line.count(words) for line in lines) for words in ("dropped", "null expert", "by no expert")]
    assert counts == [found.dropped[0].sum(), found.null[0], found.unchosen[0]]
    assert counts[1] if case == "in_bytes" else counts[2]
    for side, words in (("bottom", "dropped"), ("top", "null expert|by no expert")):
        is_marked = [style != "none" for style in style_of(cells, f"border-{side}-style")]
        assert is_marked == [bool(re.search(words, "".join(step))) for step in steps]


def test_the_mouse_the_keyboard_and_a_finger_show_the_models_gates(visit, in_bytes):
    path, _, model = in_bytes
    ids = list(f"\n{TEXTS['русский.txt']}".encode())[:SEQ_LEN]
    routing = model.route([ids])[0]
    slots = zip(*(np.ravel(field[0, 3:5]) for field in (routing.experts, routing.weights, ~routing.null)), strict=True)
    gates = {f"expert {expert}: {gate:.3f}" for expert, gate, is_real in slots if is_real}

    def shown(page):
        panel, menu = (page.locator(name).bounding_box() for name in ("#gates", "nav"))
        assert menu["y"] + menu["height"] <= panel["y"] <= page.viewport_size["height"] - panel["height"] + 1
        assert re.findall(r"<0x(..)> at position (\d+)", page.inner_text("#gates")) == [("D1", "3"), ("8A", "4")]
        return set(re.findall(r"expert \d+: [\d.]+", page.inner_text("#gates")))

    page = visit(path)
    for key in ("Tab", "Tab", "ArrowRight", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    assert shown(page) == gates != set()
    page.keyboard.press("End")
    page.locator("#text span", has_text="ъ").hover()
    assert shown(page) == gates
    page = visit(path, **PHONE)
    page.locator("#text span", has_text="ъ").tap()
    assert shown(page) == gates


def test_back_returns_to_the_layer_and_its_experts_by_set(visit, in_bytes):
    path, found, _ = in_bytes
    page = visit(path)
    page.select_option("#layer", "1")
    page.goto("about:blank")
    page.go_back()
    assert page.input_value("#layer") == "1"
    assert f"drops {found.dropped[1].sum() / found.requested[1].sum():.1%}" in page.inner_text("#summary")

    shares = 100 * found.requested_by_set[:, 1] / found.requested_by_set[:, 1].sum(1, keepdims=True)
    assert page.locator("#sets th").all_inner_texts() == list(TEXTS)
    for own, row in zip(shares, page.locator("#sets td").all_inner_texts(), strict=True):
        experts = [int(expert) for expert in re.findall(r"expert (\d+)", row)]
        assert own[experts].tolist() == sorted(own, reverse=True)[:6]
    page.click("summary")
    table = [float(cell.removesuffix("%")) for cell in page.locator("#shares td").all_inner_texts()]
    np.testing.assert_allclose(np.reshape(table, (64, -1)), shares.T, atol=0.06)


@pytest.fixture
def one_plot(monkeypatch):
    """Drawing is most of a report's time, and other tests draw every plot."""
    draw = figures.draw
    monkeypatch.setattr(figures, "draw", lambda subject, *plots: draw(subject, *plots[:1]))


def assert_report_shows(page, name):
    assert name in page.locator("td").all_text_contents()
    assert page.locator("script, img:not([src^='data:'])").count() == 0
    assert_fits_and_has_its_pictures(page)


@pytest.mark.filterwarnings("error:Glyph")  # Matplotlib warns of each box that it draws.
def test_a_sweeps_report(visit, one_plot, tmp_path):
    folder, name = shutil.copytree(FIXTURES / "sweep_v1", tmp_path / "sweep"), f"тесно 紧 {HOSTILE}"
    manifest = json.loads((folder / "sweep.json").read_text())
    manifest["settings"][name] = manifest["settings"].pop("tight")
    (folder / "sweep.json").write_text(json.dumps(manifest))
    assert cli.main(["report", str(folder)]) == 0
    assert_report_shows(visit(folder / "report.html", **PHONE), name)


@pytest.mark.filterwarnings("error:Glyph")
def test_a_ladders_report(visit, one_plot, sweep, tmp_path):  # noqa: F811
    name = f"лучше 好 {HOSTILE}"
    sweep(plots=True, settings={"plain": {}, name: LADDER["settings"]["better"]})
    page = visit(tmp_path / "out/report.html", **PHONE)
    assert_report_shows(page, name)
    assert f"“{name}” needs fewer FLOPs" in page.locator("p").first.inner_text()
    assert page.locator("details table:visible").count() == 0
    page.click("nav >> text=Size: m")
    assert page.locator("details[open] summary").all_inner_texts() == ["Size: m"]
    assert 0 <= page.locator("details[open] summary").bounding_box()["y"] < 100
    assert_fits_and_has_its_pictures(page)
