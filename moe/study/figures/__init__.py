"""The report's plots."""

import io
from collections.abc import Callable
from typing import Any, TypeVar

import matplotlib
from matplotlib.figure import Figure

from moe.plots import make_legible
from moe.study.document import Picture
from moe.study.figures.canvas import Canvas
from moe.study.ladder import Ladder

T = TypeVar("T", Canvas, Ladder)

_STYLE: Any = {
    "text.parse_math": False,  # Names from users stay text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ebebeb",
    "legend.frameon": False,
}


def draw(results: T, *plots: Callable[[T], Figure | None]) -> list[Picture]:
    """Returns the plots that have anything to show. A plot's docstring is its caption, with the measure filled in."""
    pictures = []
    with matplotlib.rc_context(_STYLE):
        for plot in plots:
            if (figure := plot(results)) is not None:
                make_legible(figure)
                png = io.BytesIO()
                figure.savefig(png, dpi=110, format="png")
                caption = " ".join((plot.__doc__ or "").format(**results.measure._asdict()).split())
                pictures.append(Picture(plot.__name__, caption, png.getvalue()))
    return pictures
