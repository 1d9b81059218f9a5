"""The report's plots."""

import functools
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
    "pdf.fonttype": 42,  # TrueType. Many publishers refuse the default, Type 3.
    "svg.fonttype": "none",  # Text, and not its outlines.
    "svg.hashsalt": "moe",  # With `_UNDATED`, the same runs give the same bytes.
}
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def _as_file(figure: Figure, suffix: str) -> bytes:
    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure.savefig(file, dpi=110, format=suffix, metadata=_UNDATED.get(suffix))
    figure.set_layout_engine("none")  # Every format then has the same layout.
    return file.getvalue()


def draw(results: T, *plots: Callable[[T], Figure | None]) -> list[Picture]:
    """Returns the plots that have anything to show. A plot's docstring is its caption, with the measure filled in."""
    pictures = []
    with matplotlib.rc_context(_STYLE):
        for plot in plots:
            if (figure := plot(results)) is not None:
                make_legible(figure)
                caption = " ".join((plot.__doc__ or "").format(**results.measure._asdict()).split())
                pictures.append(Picture(plot.__name__, caption, functools.cache(functools.partial(_as_file, figure))))
    return pictures
