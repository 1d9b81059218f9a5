"""The report's plots."""

import io
from collections.abc import Callable
from typing import Any, TypeVar

import matplotlib
from matplotlib.figure import Figure

from moe.plots import make_legible
from moe.study.document import Picture

Subject = TypeVar("Subject")

_STYLE: Any = {
    "text.parse_math": False,  # Names from users stay text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ebebeb",
    "legend.frameon": False,
}


def draw(subject: Subject, *plots: Callable[[Subject], Figure | None]) -> list[Picture]:
    """As far as there is anything to show in them. A plot's docstring is its caption."""
    pictures = []
    with matplotlib.rc_context(_STYLE):
        for plot in plots:
            if (figure := plot(subject)) is not None:
                make_legible(figure)
                png = io.BytesIO()
                figure.savefig(png, dpi=110, format="png")
                pictures.append(Picture(plot.__name__, " ".join((plot.__doc__ or "").split()), png.getvalue()))
    return pictures
