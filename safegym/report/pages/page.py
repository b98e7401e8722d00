"""The parts of a page, and their HTML. All text is escaped; only matplotlib's own SVG goes in as markup."""

from __future__ import annotations

import io
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import jinja2
import matplotlib.figure
import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes

from safegym.errors import SafeGymError
from safegym.report.pages.terms import Term

_PLOT_WIDTH = 5.0
"""In inches. A plot's text is then legible both on a phone and in half of a laptop's screen."""
_RASTER_DPI = 150
"""Of the colour images within an SVG."""

LabelledText = tuple[str, str]


@dataclass(frozen=True)
class Plot:
    """A figure, which is drawn only when the page is rendered.

    Attributes:
        title: Its name in a ``PlotSelector``, and for a screen reader.
        draw: Draws it on the given axis.
        caption: Shown below it.
        height: In inches.
    """

    title: str
    draw: Callable[[Axes], object]
    caption: str = ""
    height: float = 3.4


@dataclass(frozen=True)
class PlotSelector:
    """Several plots, and a drop-down list that chooses the one to show."""

    label: str
    plots: Sequence[Plot]


@dataclass(frozen=True)
class PageTable:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


@dataclass(frozen=True)
class Paragraph:
    text: str
    kind: Literal["plain", "warning", "code"] = "plain"


Element = Plot | PlotSelector | PageTable | Paragraph


@dataclass(frozen=True)
class Section:
    """A titled part of a page. One with no elements is left out.

    Attributes:
        title: Its heading.
        main: The left column on a wide screen.
        aside: The right column.
        terms: The terms that it uses. Those that no earlier part has explained are explained under its heading.
    """

    title: str
    main: Sequence[Element] = ()
    aside: Sequence[Element] = ()
    terms: Sequence[Term] = ()


@dataclass(frozen=True, kw_only=True)
class Page:
    """A whole report. All but ``sections`` and ``versions`` make up its first screen.

    Attributes:
        kind: A verdict, or ``"bounds"``, ``"estimate"`` or ``"exact"``. It labels the page and sets its colour.
        subject: What the page is about, such as the agent and the environment.
        headline: The result in one sentence.
        key_numbers: The few numbers that are set large.
        opening: What follows them: a small plot, and any warnings.
        claim: What exactly was measured, and how.
        terms: The terms that the first screen uses.
        sections: The rest of the page.
        versions: The version of each library, for the footer.
    """

    kind: str
    subject: str
    headline: str
    key_numbers: Sequence[LabelledText]
    opening: Sequence[Element] = ()
    claim: Sequence[LabelledText]
    terms: Sequence[Term]
    sections: Sequence[Section]
    versions: dict[str, str]

    def html(self) -> str:
        """Draw the plots, and return the text of a file that needs no other."""
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        plot_numbers = itertools.count()
        explained: set[Term] = set()

        def not_yet_explained(terms: Sequence[Term]) -> list[Term]:
            new_terms = [term for term in terms if term not in explained]
            explained.update(new_terms)
            return new_terms

        return templates.get_template("page.html").render(
            page=self,
            svg=lambda plot: _svg(plot, next(plot_numbers)),
            type_of=lambda element: type(element).__name__,
            not_yet_explained=not_yet_explained,
        )


def _svg(plot: Plot, number: int) -> Markup:
    """Draw a plot as an ``<svg>`` element or, if that fails, give a paragraph that says why."""
    settings = {
        "svg.fonttype": "none",  # Text stays text, which the browser draws with its own fonts.
        "svg.hashsalt": str(number),  # Keeps the ids of one page's plots apart, and the same from run to run.
        "font.size": 11,
    }
    buffer = io.StringIO()
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # From matplotlib's font, which is not used.
        figure = matplotlib.figure.Figure((_PLOT_WIDTH, plot.height), layout="constrained")
        try:
            plot.draw(figure.subplots())
        except Exception as error:  # Such as a user's function that raises at a state that no episode reached.
            reason = str(error) if isinstance(error, SafeGymError) else f"Drawing it failed with {error!r}."
            return Markup('<p class="missing">No plot. {}</p>').format(reason)
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(buffer, format="svg", transparent=True, dpi=_RASTER_DPI, metadata=no_metadata)
    document = buffer.getvalue()
    return Markup(document[document.index("<svg") :])  # Without the XML prolog.
