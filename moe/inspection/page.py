"""An inspection as one HTML file. All that comes from a user or a model goes in as JSON, and is shown as text."""

import base64
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from moe import plots

if TYPE_CHECKING:
    from moe.inspection.counts import Choices, Excerpt, Inspection, RankedToken

_RANKED_TOKENS = 10_000  # Over all experts and layers.


def _picture(draw: Callable[..., Axes], found: "Inspection", size: tuple[float, float], **options: int) -> str:
    figure, drawn, small = Figure(figsize=size, dpi=90, layout="constrained"), io.BytesIO(), io.BytesIO()
    draw(found, ax=figure.subplots(), **options)
    figure.savefig(drawn, format="png")
    Image.open(drawn).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(small, "png")  # A third of the size.
    return f"data:image/png;base64,{base64.b64encode(small.getvalue()).decode()}"


def _routings(choices: "Choices", layer: int) -> Iterator[dict[str, object]]:
    """Yields each token's marks, its number of null experts, and its slots by falling gate.

    A slot is the expert, the gate in thousandths, and -1 if it is dropped or else the expert that was asked for.
    """
    kept, requested, null = choices.kept[layer], choices.requested[layer], choices.null[layer]
    gates = (1000 * np.nan_to_num(choices.gates[layer])).round()
    slots = np.stack([choices.experts[layer], gates, np.where(kept, choices.asked[layer], -1)], -1).astype(int)
    for token, own in enumerate(slots):
        routing = {
            "slots": sorted(own[requested[token]].tolist(), key=lambda slot: -slot[1]),
            "marks": plots.marks_of(kept[token], requested[token], null[token]),
            "nulls": int(null[token].sum()),
        }
        yield {name: value for name, value in routing.items() if value}


def _percentages(counts: Int[np.ndarray, "*sets experts"]) -> list[float] | list[list[float]]:
    return (100 * counts / counts.sum(-1, keepdims=True).clip(min=1)).round(2).tolist()


def _summary(found: "Inspection", layer: int) -> str:
    requests, null = found.requested[layer].sum(), found.null[layer]
    parts = [f"drops {found.dropped[layer].sum() / max(1, requests):.1%} of its assignments"]
    if found.null.any():
        parts.append(f"{null / max(1, requests + null):.1%} of choices are null experts")
    if found.unchosen.any():
        parts.append(f"{found.unchosen[layer] / found.seen.sum():.1%} of tokens are chosen by no expert")
    return "; ".join(parts)


def _listed(tokens: "list[RankedToken]") -> list[tuple[str, int, int]]:
    return [(token.text, round(100 * token.share), token.seen) for token in tokens]


def _layer(found: "Inspection", layer: int) -> dict[str, object]:
    experts = found.num_experts[layer]
    count = int(np.clip(_RANKED_TOKENS // found.num_experts.sum(), 3, 10))
    return {
        "routings": [list(_routings(excerpt.choices, layer)) for excerpt in found.excerpts],
        "summary": _summary(found, layer),
        "shares": _percentages(found.requested[layer, :experts]),
        "sharesBySet": _percentages(found.requested_by_set[:, layer, :experts]),
        "specialities": [_listed(found.specialities(layer, expert, count)) for expert in range(experts)],
        "dropped": _listed(found.most_dropped(layer)),
        "load": _picture(plots.expert_load, found, (5.6, 4), layer=layer),
        "together": _picture(plots.co_activation, found, (5, 4), layer=layer),
    }


def _excerpt(found: "Inspection", excerpt: "Excerpt") -> dict[str, object]:
    spellings = map(found.spell, excerpt.ids)
    return {"set": excerpt.set, "tokens": list(zip(excerpt.tokens, spellings, excerpt.positions, strict=True))}


def render(found: "Inspection") -> str:
    layers, experts = found.dropped.shape
    facts = found.facts | {
        "Tokens": f"{found.seen.sum():,} in windows of {found.tokens_by_position.shape[1]:,}",
        "Dropped": f"{found.dropped.sum() / max(1, found.requested.sum()):.1%} of assignments",
    }
    if found.damaged_steps:
        facts["Damaged checkpoints, left out"] = ", ".join(map(str, found.damaged_steps))
    content = {
        "facts": facts,
        "sets": found.sets,
        "marks": plots.MARKS,
        "noColour": plots.colour_of(None),
        "colours": [plots.colour_of(expert) for expert in range(experts)],
        "excerpts": [_excerpt(found, excerpt) for excerpt in found.excerpts],
        "layers": [_layer(found, layer) for layer in range(layers)],
        "byPosition": bool(found.dropped.any()) and _picture(plots.drops_by_position, found, (10, 3.6)),
        "settling": len(found.agreement) > 1 and _picture(plots.router_saturation, found, (10, 3.6)),
    }
    # No "<" is left that could end the script.
    text = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    return Path(__file__).with_name("page.html").read_text(encoding="utf-8").replace("CONTENT", text)
