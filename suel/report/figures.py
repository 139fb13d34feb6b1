"""The report's plots. Each public function returns the text of an SVG element."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from math import ceil

import matplotlib as mpl
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from suel.arrays import Floats, Ints
from suel.formatting import truncate_name

# From Okabe and Ito's palette. Lines and fills also differ in pattern, for grayscale printing.
BLUE = "#0072b2"
ORANGE = "#d55e00"
GREY = "#77808a"
NEAR_BLACK = "#1d252d"
# A heat map of more predictors than this labels its groups instead of its predictors.
MAX_LABELLED_TICKS = 40
# A larger matrix is subsampled to at most this many cells on a side.
MAX_HEAT_MAP_PIXELS = 600

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "legend.frameon": False,
}


def _render_as_svg[**P](draw: Callable[P, Figure]) -> Callable[P, str]:
    """Decorate `draw`, which returns a Figure, to return reproducible SVG in the report's style."""

    @wraps(draw)
    def render_svg(*args: P.args, **kwargs: P.kwargs) -> str:
        """Call `draw`, and return its figure as an <svg> element with no XML header."""
        buffer = io.StringIO()
        style = mpl.style.context(["default", _STYLE | {"svg.hashsalt": draw.__name__}])
        with style, warnings.catch_warnings():
            # The browser renders the text with its own fonts, so missing glyphs do not matter.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            empty_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            draw(*args, **kwargs).savefig(buffer, format="svg", metadata=empty_metadata)
        document = buffer.getvalue()
        return document[document.index("<svg") :]

    return render_svg


def _create_axes(x_label: str, y_label: str, width_inches: float = 4.8) -> tuple[Figure, Axes]:
    """Return a new figure and its single labelled axes, with margins of a fixed size."""
    figure = Figure((width_inches, 2.9))
    bounds = (0.76 / width_inches, 0.16, 1 - 0.9 / width_inches, 0.8)
    return figure, figure.add_axes(bounds, xlabel=x_label, ylabel=y_label)


def _format_y_axis_as_percent(axes: Axes) -> None:
    """Label the y axis of `axes`, whose values are fractions, in percent."""
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
    axes.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:.3g}%")


@_render_as_svg
def plot_heat_map(matrix: Floats, names: Sequence[str], groups: Ints, color_limit: float) -> Figure:
    """Plot a heat map with a box around each group of predictors.

    Args:
        matrix: (M, M) values, sorted by group. NaN cells are gray.
        names: Name of each predictor.
        groups: (M,) group number of each predictor.
        color_limit: The color scale spans -`color_limit` to `color_limit`.
    """
    predictor_count = len(names)
    shows_names = predictor_count <= MAX_LABELLED_TICKS
    tick_labels = [truncate_name(name, 22) for name in names]
    font_size = min(9.0, 230 / predictor_count) if shows_names else 8.0
    # Lengths are fractions of the figure's width. The color bar takes the space on the right.
    margin = 0.03 + max(map(len, tick_labels)) * font_size / 600 if shows_names else 0.1
    side = 0.84 - margin
    height = 0.86
    figure = Figure((4.8, 4.8 * height))
    axes = figure.add_axes((margin, margin / height, side, side / height))
    stride = ceil(predictor_count / MAX_HEAT_MAP_PIXELS)
    image = axes.imshow(
        matrix[::stride, ::stride],
        cmap=mpl.colormaps["RdBu"].with_extremes(bad="#c4c9ce"),
        vmin=-color_limit,
        vmax=color_limit,
        interpolation="none",
        extent=(0, predictor_count, predictor_count, 0),
    )
    color_bar = axes.inset_axes((1.03, 0, 0.035, 1))
    figure.colorbar(image, cax=color_bar, ticks=MaxNLocator(5, steps=[1, 2, 5], symmetric=True))
    if shows_names:
        # Red and blue are equally dark in grayscale, so negative cells get a minus sign.
        rows, columns = np.nonzero(matrix < -0.25 * color_limit)
        marker_size = min(6, 70 / predictor_count)
        axes.plot(columns + 0.5, rows + 0.5, "_", color=NEAR_BLACK, ms=marker_size, mew=0.8)

    group_starts = np.flatnonzero(np.diff(groups, prepend=-1))
    group_sizes = np.diff(group_starts, append=predictor_count)
    for start, size in zip(group_starts.tolist(), group_sizes.tolist(), strict=True):
        if size > predictor_count / 200:
            axes.add_patch(Rectangle((start, start), size, size, fill=False, ec=NEAR_BLACK, lw=0.9))

    ticks = np.arange(predictor_count) + 0.5
    if not shows_names:
        is_large = group_sizes >= predictor_count / 20
        ticks = (group_starts + group_sizes / 2)[is_large]
        tick_labels = [str(group) for group in groups[group_starts][is_large]]
        axes.set(xlabel="predictors, by group", ylabel="group" if tick_labels else "")
    axes.set_xticks(ticks, tick_labels, rotation=90 if shows_names else 0, fontsize=font_size)
    axes.set_yticks(ticks, tick_labels, fontsize=font_size)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


@_render_as_svg
def plot_scree(eigenvalues: Floats, noise_eigenvalue: float) -> Figure:
    """Plot descending `eigenvalues`, with a line at the largest expected from noise alone."""
    figure, axes = _create_axes("component", "eigenvalue")
    axes.plot(np.arange(len(eigenvalues)) + 1, eigenvalues, "o-", color=BLUE, ms=4, clip_on=False)
    axes.axhline(noise_eigenvalue, color=ORANGE, ls="--", label="largest expected from noise")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5]))
    axes.set_xlim(0.5, len(eigenvalues) + 0.5)
    axes.set_ylim(bottom=min(0, eigenvalues.min()))
    axes.legend()
    return figure


@_render_as_svg
def plot_score_histogram(scores: Floats, labels: Floats | None) -> Figure:
    """Plot a histogram of the (N,) `scores`, or one for each class if there are 0/1 `labels`."""
    figure, axes = _create_axes("score", "rows" if labels is None else "share of each class")
    bin_count = int(np.clip(np.sqrt(len(scores)), 8, 50))
    edges = np.histogram_bin_edges(scores, bin_count)
    if labels is None:
        counts = np.histogram(scores, bin_count)[0]
        axes.stairs(counts, edges, fill=True, color=BLUE)
        # On a linear scale, a rare class would be invisible beside one tall bar.
        if 2 * counts.max() > counts.sum():
            axes.set(yscale="log", ylim=(0.5, None))
            axes.yaxis.set_major_formatter("{x:,.0f}")
            axes.minorticks_off()
        return figure
    negative, positive = (np.histogram(scores[labels == label], edges)[0] for label in (0, 1))
    axes.stairs(negative / negative.sum(), edges, fill=True, color=BLUE, alpha=0.45, label="no")
    axes.stairs(positive / positive.sum(), edges, color=ORANGE, hatch="////", lw=1.3, label="yes")
    _format_y_axis_as_percent(axes)
    axes.legend()
    return figure


@_render_as_svg
def plot_curves(
    curves: Mapping[str, Floats], x_label: str, y_label: str, baseline: tuple[float, float]
) -> Figure:
    """Plot up to three named ROC or precision-recall `curves`, each an array of (x, y) rows.

    `baseline` has the y values of a random classifier at x = 0 and x = 1.
    """
    figure, axes = _create_axes(x_label, y_label, width_inches=3.3)
    axes.plot([0, 1], baseline, color=GREY, ls=":", label="chance")
    styles = [(BLUE, "-", 3), (ORANGE, "--", 2), (NEAR_BLACK, "-.", 1)]
    for (name, points), (color, dashes, zorder) in zip(curves.items(), styles, strict=False):
        axes.plot(*points.T, dashes, color=color, lw=1.3, label=name, clip_on=False, zorder=zorder)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.legend(loc="best")
    return figure


@_render_as_svg
def plot_deciles(positive_rates: Floats, prevalence: float) -> Figure:
    """Plot the fraction of positives in each score decile, highest first, and the `prevalence`."""
    figure, axes = _create_axes(
        "tenth of rows, highest scores first", "share positive", width_inches=3.3
    )
    deciles = np.arange(len(positive_rates)) + 1
    axes.bar(deciles, positive_rates, color=BLUE)
    axes.axhline(prevalence, color=ORANGE, ls="--", label="all rows")
    axes.set_xticks(deciles)
    _format_y_axis_as_percent(axes)
    axes.legend()
    return figure
