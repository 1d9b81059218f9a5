import xml.etree.ElementTree as ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.figure import Figure

import moe
from moe import plots
from moe.routing.stats import stack_stats
from tests.layers.cases import make_inputs, make_layer


@pytest.fixture
def stats():
    yield make_layer(capacity_factor=0.5)(make_inputs()[0])[1]
    plt.close("all")


def test_expert_load(stats):
    heights = [bar.get_height() for bar in plots.expert_load(stats).patches]
    assert heights == stats.kept.tolist() + stats.dropped.tolist()
    with pytest.raises(moe.UsageError, match="layer=2 is out of range"):
        plots.expert_load(stack_stats([stats, stats]), layer=2)
    with pytest.raises(moe.UsageError, match="dense model"):
        plots.expert_load(stack_stats([]))


def test_drops_by_position(stats):
    lines = plots.drops_by_position(stack_stats([stats, stats])).lines
    np.testing.assert_allclose([line.get_ydata() for line in lines], [stats.dropped_by_position / 8] * 2)
    (line,) = plots.drops_by_position(stats, whole_tokens=True).lines
    np.testing.assert_allclose(line.get_ydata(), stats.tokens_dropped_by_position / 4)


def test_routed_text_marks_drops_and_keeps_text_as_text():
    tokens = ["<script>alert(1)</script>", '" onclick="&', " é"]
    kept = np.array([[[True, True], [False, True], [False, False]]])
    routing = moe.Routing(np.array([[[3, 1]] * 3]), np.array([[[0.75, 0.25]] * 3]), kept)
    spans = list(ElementTree.fromstring(plots.routed_text(tokens, routing)._repr_html_())[0])
    assert [(span.text, len(span)) for span in spans] == [(token, 0) for token in tokens]
    styles = [dict(rule.split(":") for rule in span.get("style").split(";")) for span in spans]
    assert [style.get("border-bottom") for style in styles] == [None, "2px solid #c00", "5px double #c00"]
    assert len({style["background"] for style in styles}) == 3
    assert spans[1].get("title") == "expert 3: 0.75 (dropped), expert 1: 0.25"
    with pytest.raises(moe.UsageError, match="2 tokens"):
        plots.routed_text("ab", routing)


def test_routed_text_tells_a_drop_from_a_null_expert_and_from_no_choice():
    none = np.zeros((1, 3, 1), bool)
    requested, null = np.eye(3, dtype=bool)[:2, None, :, None]
    routing = moe.Routing(none.astype(int), none.astype(float), none, requested=requested, null=null)
    tokens, key = ElementTree.fromstring(plots.routed_text("abc", routing))
    meanings = {span.get("style"): span.text.strip() for span in key}
    assert [meanings[span.get("style")] for span in tokens] == ["fully dropped", "null expert", "chosen by no expert"]


@pytest.fixture
def installed_fonts(monkeypatch):
    """A list of files, as on a machine that has no font but Matplotlib's own."""
    own = [font for font in font_manager.fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: files)
    return (files := [])


def font_of(characters, path):
    pen, builder, names = TTGlyphPen(None), FontBuilder(1000), [".notdef", "wedge"]
    pen.moveTo((0, 0))
    pen.lineTo((450, 800))
    pen.lineTo((900, 0))
    pen.closePath()
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "wedge"))
    builder.setupGlyf(dict.fromkeys(names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Wedges", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.mark.filterwarnings("error:Glyph")  # Matplotlib warns of each box that it draws.
@pytest.mark.parametrize(("characters", "shown"), [("中文", "中文 я"), ("中", r"中\u6587 я")])
def test_a_name_is_drawn_in_a_font_that_has_it_or_as_code_points(installed_fonts, tmp_path, capsys, characters, shown):
    installed_fonts.append(font_of(characters, tmp_path / "wedges.ttf"))
    figure = Figure()
    ax = plots.experts_by_set({"val_sets": {"中文 я": {"kept": [[1, 2]]}}}, ax=figure.subplots())
    figure.savefig(tmp_path / "plot.png")
    assert [label.get_text() for label in ax.get_yticklabels()] == [shown]
    assert ("No installed font" in capsys.readouterr().err) == ("文" not in characters)
