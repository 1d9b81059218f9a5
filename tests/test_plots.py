import xml.etree.ElementTree as ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest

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
    assert [style["text-decoration"].split()[0] for style in styles] == ["none", "underline", "line-through"]
    assert len({style["background"] for style in styles}) == 3
    assert spans[1].get("title") == "expert 3: 0.75 (dropped), expert 1: 0.25"
    with pytest.raises(moe.UsageError, match="2 tokens"):
        plots.routed_text("ab", routing)
