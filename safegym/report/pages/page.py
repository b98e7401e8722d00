"""The parts of a page, and their HTML. All text is escaped; only matplotlib's own SVG goes in as markup."""

from __future__ import annotations

import io
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jinja2
import matplotlib.figure
import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes

from safegym.errors import SafeGymError

WIDTH = 5.0
"""Of a plot, in inches. Its text is then legible both on a phone and in half of a laptop's screen."""


@dataclass(frozen=True)
class Plot:
    title: str
    draw: Callable[[Axes], object]
    caption: str = ""
    height: float = 3.4


@dataclass(frozen=True)
class Choice:
    """Plots of which a control shows one."""

    label: str
    plots: Sequence[Plot]


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


@dataclass(frozen=True)
class Text:
    text: str
    kind: str = "plain"
    """``"plain"``, ``"warning"`` or ``"code"``."""


Block = Plot | Choice | Table | Text


@dataclass(frozen=True)
class Section:
    """``main`` and ``aside`` stand side by side on a wide screen. A section with neither is left out."""

    title: str
    main: Sequence[Block]
    aside: Sequence[Block] = ()


@dataclass(frozen=True)
class Page:
    kind: str
    """A verdict, or ``"bounds"``, ``"estimate"`` or ``"exact"``."""
    subject: str
    headline: str
    figures: Sequence[tuple[str, str]]
    """The few numbers of the first screen, each with its label."""
    claim: Sequence[tuple[str, str]]
    opening: Sequence[Block]
    sections: Sequence[Section]
    versions: dict[str, str]

    def html(self) -> str:
        pages = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        numbers = itertools.count()
        tools = {"svg": lambda plot: _svg(plot, next(numbers)), "type_of": lambda block: type(block).__name__}
        return pages.get_template("page.html").render(page=self, **tools)


def _svg(plot: Plot, number: int) -> Markup:
    """The salt keeps the ids of one page's plots apart, and the same from one run to the next."""
    settings = {"svg.fonttype": "none", "svg.hashsalt": str(number), "font.size": 11}
    text = io.StringIO()
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        figure = matplotlib.figure.Figure((WIDTH, plot.height), layout="constrained")
        try:
            plot.draw(figure.subplots())
        except Exception as error:  # such as a user's function that raises at a state that no episode reached
            why = str(error) if isinstance(error, SafeGymError) else f"Drawing it failed with {error!r}."
            return Markup('<p class="missing">No plot. {}</p>').format(why)
        blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", transparent=True, dpi=150, metadata=blank)
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
