"""Draws the manual's pictures from real routings: `python docs/figures/draw.py [FOLDER]`."""

import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch

import moe

WIDTH = 16
COLOURS = ["#4477aa", "#228833", "#aa3377", "#997700"]
DROPPED, PALE = "#dd2222", "#f1f1f1"
RULES = {
    "position": "the earliest tokens",
    "paced": "high gates, saving slots for later",
    "reroute": "the earliest, and moves the rest",
    "first_choice": "first choices, then second ones",
    "priority": "the highest gates",
    "random": "a uniform sample",
}


def routed(
    shape: tuple[int, int], experts: int, top_k: int, factor: float | None, drop: str = "position"
) -> moe.Routing:
    """Random tokens through a new layer. A direction that they share makes some experts popular."""
    rng = np.random.default_rng(3)
    x = rng.normal(size=(*shape, WIDTH)) + 0.35 * rng.normal(size=WIDTH)
    layer = moe.MoE(WIDTH, WIDTH, experts, top_k, factor, drop, rngs=nnx.Rngs(0))
    return jax.device_get(layer.route(x.astype(np.float32)))


def canvas(ax: Axes, x: tuple[float, float], y: tuple[float, float]) -> Axes:
    ax.set(xlim=x, ylim=y, aspect="equal")
    ax.set_axis_off()
    return ax


def box(
    ax: Axes, x: float, y: float, size: tuple[float, float], face: str, edge: str, text: str = "", ink: str = "black"
) -> None:
    corner = x - size[0] / 2, y - size[1] / 2
    ax.add_patch(
        FancyBboxPatch(corner, *size, "round,pad=0,rounding_size=0.1", facecolor=face, edgecolor=edge, zorder=2)
    )
    ax.text(x, y, text, ha="center", va="center", color=ink, fontsize=10, linespacing=1.5, zorder=3)


def capacity() -> Figure:
    tokens, experts = 12, 4
    routing = routed((1, tokens), experts, 1, 1.0)
    chosen, kept = routing.experts[0, :, 0], routing.kept[0, :, 0]
    slots = moe.expert_capacity(tokens, experts, 1, 1.0)
    figure = Figure(figsize=(8.4, 2.6), layout="constrained")
    ax = canvas(figure.subplots(), (-3.2, 15), (-1.3, 4.2))
    ax.text(-3.1, 3, "Tokens, in order", va="center")
    ax.text(-3.1, 0, f"Experts, with\n{slots} slots each", va="center")
    for expert, colour in enumerate(COLOURS):
        middle = 1.6 + 3.7 * expert
        ax.text(middle, -0.95, f"expert {expert}", ha="center", va="center", color=colour)
        served = np.flatnonzero((chosen == expert) & kept)
        for slot in range(slots):
            box(ax, middle + slot - 1, 0, (0.85, 0.85), PALE, colour)
        for slot, token in enumerate(served):
            box(ax, middle + slot - 1, 0, (0.85, 0.85), colour, colour, str(token), "white")
            ax.plot([0.6 + 1.2 * token, middle + slot - 1], [2.6, 0.42], color=colour, linewidth=1.2)
    for token, expert in enumerate(chosen):
        colour = COLOURS[expert]
        box(
            ax,
            0.6 + 1.2 * token,
            3,
            (0.85, 0.85),
            colour if kept[token] else "white",
            colour,
            str(token),
            "white" if kept[token] else colour,
        )
        if not kept[token]:
            ax.text(0.6 + 1.2 * token, 3.75, "dropped", ha="center", va="center", color=DROPPED, fontsize=8.5)
    return figure


def drop_rules() -> Figure:
    tokens, experts, top_k, factor = 64, 4, 2, 0.85
    asked = routed((1, tokens), experts, top_k, None)
    places = np.broadcast_to(np.arange(tokens)[:, None], (tokens, top_k))
    figure = Figure(figsize=(9, 8.2), layout="constrained")
    for ax, (rule, keeps) in zip(figure.subplots(len(RULES), sharex=True), RULES.items(), strict=True):
        routing = routed((1, tokens), experts, top_k, factor, rule)
        kept, sizes = routing.kept[0], 8 + 70 * asked.weights[0] ** 2
        moved = kept & (routing.experts[0] != asked.experts[0])
        stays = kept & ~moved
        ax.scatter(places[stays], asked.experts[0][stays], sizes[stays], COLOURS[0], linewidths=0)
        ax.scatter(places[~stays], asked.experts[0][~stays], sizes[~stays], DROPPED, marker="x", linewidths=1.2)
        ax.scatter(places[moved], routing.experts[0][moved], 30, "none", edgecolors=COLOURS[1], linewidths=1.5)
        ax.set_title(f"{rule} keeps {keeps}", loc="left", fontsize=10, fontweight="bold")
        ax.set_title(
            f"{(~kept).sum()} dropped; {(~kept.any(1)).sum()} tokens left with no expert", loc="right", fontsize=9
        )
        ax.set(yticks=range(experts), ylabel="expert", ylim=(experts - 0.4, -0.6), xlim=(-1, tokens))
        ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel("position in the sequence")
    marks = [
        Line2D([], [], linestyle="", marker="o", color=COLOURS[0], label="kept; larger for a higher gate"),
        Line2D([], [], linestyle="", marker="x", color=DROPPED, label="refused"),
        Line2D([], [], linestyle="", marker="o", color=COLOURS[1], fillstyle="none", label="taken by another expert"),
    ]
    figure.legend(handles=marks, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _span(indices: slice) -> str:
    return f"{indices.start}, {indices.stop - 1}"


def _mesh(ax: Axes) -> None:
    mesh = jax.make_mesh((2, 4), ("data", "expert"))
    with jax.set_mesh(mesh):
        weights = moe.Experts(WIDTH, WIDTH, 8, rngs=nnx.Rngs(0)).up.kernel[...]
        batch = jax.device_put(np.zeros(16), jax.P(("data", "expert")))
    experts, sequences = (x.sharding.devices_indices_map(x.shape) for x in (weights, batch))
    for (row, column), device in np.ndenumerate(mesh.devices):
        text = f"device {device.id}\nexperts {_span(experts[device][0])}\nsequences {_span(sequences[device][0])}"
        box(ax, 4 * column, -2.2 * row, (3.5, 1.8), "white", COLOURS[column], text)
    arrow = {"arrowstyle": "<->", "color": "black"}
    ax.annotate("", (-1.75, 1.25), (13.75, 1.25), arrowprops=arrow)
    ax.text(6, 1.45, "expert axis: tokens travel along it", ha="center")
    ax.annotate("", (-2.2, 0.9), (-2.2, -3.1), arrowprops=arrow)
    ax.text(-2.5, -1.1, "data axis:\ngradients are\nsummed along it", ha="right", va="center")


def _exchange(ax: Axes) -> None:
    routing = routed((4, 3), 8, 2, None)
    ax.text(-2.5, 0, "Tokens, with\ntheir two experts", ha="right", va="center")
    ax.text(-2.5, -3.4, "A token arrives\nonce at a device", ha="right", va="center")
    for device, colour in enumerate(COLOURS):
        for y, text in ((0.75, f"from device {device}"), (-4.35, f"at device {device}")):
            ax.text(4 * device, y, text, ha="center", va="center", color=colour)
        comes = np.argwhere(((routing.experts // 2 == device) & routing.kept).any(-1))
        for slot, (home, token) in enumerate(comes):
            x = 4 * device + 0.44 * (slot - (len(comes) - 1) / 2)
            box(ax, x, -3.4, (0.36, 0.7), COLOURS[home], COLOURS[home])
            ax.plot([4 * home + 1.15 * (token - 1), x], [-0.35, -3.05], color=COLOURS[home], linewidth=1)
        for token, own in enumerate(routing.experts[device]):
            box(
                ax, 4 * device + 1.15 * (token - 1), 0, (1, 0.7), colour, colour, "{}, {}".format(*sorted(own)), "white"
            )


def mesh_and_exchange() -> Figure:
    figure = Figure(figsize=(9.5, 6), layout="constrained")
    above, below = figure.subplots(2)
    _mesh(canvas(above, (-5.8, 14), (-3.3, 2)))
    _exchange(canvas(below, (-5.8, 14), (-4.8, 1.2)))
    above.set_title("A mesh of 2 x 4, with 8 experts and 16 sequences", loc="left", fontweight="bold")
    below.set_title("The exchange in its first row. Results return along the same lines", loc="left", fontweight="bold")
    return figure


def main(folder: Path) -> None:
    for draw in (capacity, drop_rules, mesh_and_exchange):
        draw().savefig(folder / f"{draw.__name__}.png", dpi=110)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
