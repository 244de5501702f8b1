"""Reads the data back out of a matplotlib figure, for clients that draw charts themselves."""

import functools
import re
from collections.abc import Callable
from typing import Any

from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.category import StrCategoryFormatter
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import Wedge
from matplotlib.ticker import FixedLocator

Chart = dict[str, Any]

_MAX_POINTS = 200_000
_UNIT = re.compile(r"\s[(\[]([^()\[\]]+)[)\]]\s*$")
_BOX_FIGURES = {
    "min": "whislo",
    "first_quartile": "q1",
    "median": "med",
    "third_quartile": "q3",
    "max": "whishi",
    "outliers": "fliers",
}


def record_box_plots() -> None:
    """A drawn box plot is only loose lines, so its figures are noted on their way in."""
    draw = Axes.bxp

    @functools.wraps(draw)
    def bxp(axes: Any, bxpstats: Any, *args: Any, **options: Any) -> Any:
        drawn = draw(axes, bxpstats, *args, **options)
        boxes = vars(axes).setdefault("_caisson_boxes", [])
        boxes += zip(bxpstats, drawn["medians"], strict=False)
        return drawn

    Axes.bxp = bxp


def describe(figure: Any) -> Chart | None:
    charts = [_chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return charts[0] if charts else None


def _chart(axes: Any) -> Chart:
    found = (chart for read in (_pie, _boxes, _bars, _lines, _scatter) if (chart := read(axes)))
    unknown = {"type": "unknown", "elements": []}
    return {"title": axes.get_title() or None, **next(found, unknown)}


def _pie(axes: Any) -> Chart | None:
    elements = [
        {"label": each.get_label(), "angle": round(each.theta2 - each.theta1, 4), "radius": each.r}
        for each in axes.patches
        if isinstance(each, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def _boxes(axes: Any) -> Chart | None:
    boxes = [box for box in vars(axes).get("_caisson_boxes", ()) if box[1].axes is axes]
    if not boxes:
        return None
    ends = boxes[0][1].get_xydata()
    upright = bool(ends[0][1] == ends[-1][1])
    along, across = (axes.xaxis, axes.yaxis) if upright else (axes.yaxis, axes.xaxis)
    name = _namer(along)
    elements = [
        {
            "label": name(median.get_xydata()[:, int(not upright)].mean()),
            **{ours: figures.get(theirs, []) for ours, theirs in _BOX_FIGURES.items()},
        }
        for figures, median in boxes
    ]
    return {"type": "box_and_whisker", "elements": elements, **_labels(along, across)}


def _bars(axes: Any) -> Chart | None:
    groups = [each for each in axes.containers if isinstance(each, BarContainer)]
    if not groups:
        return None
    upright = groups[0].orientation != "horizontal"
    along, across = (axes.xaxis, axes.yaxis) if upright else (axes.yaxis, axes.xaxis)
    name = _namer(along)
    elements = [
        {
            "label": name(bar.get_center()[int(not upright)]),
            "group": _series_name(group, "Group", number),
            "value": float(bar.get_height() if upright else bar.get_width()),
        }
        for number, group in enumerate(groups)
        for bar in group
    ]
    return {"type": "bar", "elements": elements, **_labels(along, across)}


def _lines(axes: Any) -> Chart | None:
    # Lines in other coordinates, as axhline draws, are guides and not data.
    lines = [each for each in axes.lines if each.get_transform() == axes.transData]
    series = [(each, each.get_xydata()) for each in lines if len(each.get_xydata())]
    return _points("line", "Line", axes, series)


def _scatter(axes: Any) -> Chart | None:
    clouds = [each for each in axes.collections if isinstance(each, PathCollection)]
    return _points("scatter", "Group", axes, [(each, each.get_offsets()) for each in clouds])


def _points(kind: str, noun: str, axes: Any, series: list[tuple[Any, Any]]) -> Chart | None:
    if not 0 < sum(len(points) for _, points in series) <= _MAX_POINTS:
        return None
    chart = {"type": kind, **_labels(axes.xaxis, axes.yaxis)}
    readers = []
    for letter, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        scale, read = _scale(axis)
        readers.append(read)
        chart[f"{letter}_scale"] = scale
        chart[f"{letter}_ticks"] = [read(tick) for tick in axis.get_ticklocs()]
        chart[f"{letter}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    read_x, read_y = readers
    chart["elements"] = [
        {
            "label": _series_name(artist, noun, number),
            # A gap in a line is NaN, and one in a scatter plot is masked.
            "points": [
                (read_x(x), read_y(y))
                for x, y in points.tolist()
                if x is not None and y is not None and x == x and y == y
            ],
        }
        for number, (artist, points) in enumerate(series)
    ]
    return chart


def _scale(axis: Any) -> tuple[str, Callable[[float], object]]:
    """Its name, and what turns a position into the value that was plotted."""
    formatter = axis.get_major_formatter()
    if isinstance(formatter, StrCategoryFormatter):
        return "categorical", formatter
    # pandas plots a regular time series by the ordinals of its periods.
    if frequency := getattr(formatter, "freq", None):
        from pandas import Period

        return "datetime", lambda at: Period(ordinal=round(at), freq=frequency).start_time
    if isinstance(axis.get_major_locator(), dates.DateLocator):
        return "datetime", dates.num2date
    return axis.get_scale(), float


def _namer(axis: Any) -> Callable[[float], str]:
    """Names a position: by the nearest tick, if the ticks were chosen to be names."""
    scale, read = _scale(axis)
    if scale == "categorical" or isinstance(axis.get_major_locator(), FixedLocator):
        labels = (label.get_text() for label in axis.get_ticklabels())
        if ticks := list(zip(axis.get_ticklocs(), labels, strict=False)):
            return lambda at: min(ticks, key=lambda tick: abs(tick[0] - at))[1]
    return lambda at: str(read(at)) if scale == "datetime" else f"{at:.10g}"


def _series_name(artist: Any, noun: str, number: int) -> str:
    label = str(artist.get_label() or "_")
    return f"{noun} {number}" if label.startswith("_") else label


def _labels(x_axis: Any, y_axis: Any) -> Chart:
    labels: Chart = {}
    for letter, axis in (("x", x_axis), ("y", y_axis)):
        label = axis.get_label_text()
        unit = _UNIT.search(label)
        labels |= {f"{letter}_label": label or None, f"{letter}_unit": unit and unit[1]}
    return labels
