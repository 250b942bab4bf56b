"""Select the plots of a run and their data. Many rankers are divided among several panels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from rankbench.report import charts
from rankbench.report.breakdowns import group_scores
from rankbench.report.charts import AxisScale, IntervalBar, Series, TimedPoint
from rankbench.report.ordering import (
    FAMILY_ORDER,
    find_contenders,
    get_family,
    get_significant_sign,
    select_rankers,
    sort_by_score,
)
from rankbench.report.protocol import compute_split_scores, get_split_noun
from rankbench.results.records import AttributeSummary, Score
from rankbench.results.schema import ALPHA, RankerResult, Results, Trial
from rankbench.text import format_number, format_seconds, format_value, join_names

_MAX_PANEL_LINES = 7
_MAX_LOGGED_METRICS = 3
_MIN_SECONDS = 0.001

_Curve = dict[int, float]


class Plot(NamedTuple):
    section: str
    title: str
    draw: Callable[[], Figure]

    @property
    def name(self) -> str:
        """The stem of the plot's file name."""
        return re.sub(r"[^a-z0-9]+", "-", f"{self.section} {self.title}".lower()).strip("-")

    def render_image(self, format_name: str) -> bytes:
        return charts.render_figure(self.draw, format_name)


def build_plots(results: Results, labels: Sequence[str] = ()) -> list[Plot]:
    """Return the plots of a run, which are drawn when they are rendered.

    If `labels` is given, exactly these rankers are drawn, and all of them set the scale.
    """
    rankers = [
        ranker
        for ranker in sort_by_score(results)
        if ranker.status == "ok" and (not labels or ranker.label in labels)
    ]
    builder = _PlotBuilder(results, rankers, list(labels) or find_contenders(results))
    plots = [
        *builder.plot_sweeps(),
        *builder.plot_differences(),
        *builder.plot_cutoffs(),
        *builder.plot_fit_time(),
        *builder.plot_learning_curves(),
        *builder.plot_logged_metrics(),
        *builder.plot_activity(),
        *(plot for one in results.data.attributes for plot in builder.plot_attribute(one)),
        *builder.plot_splits(),
        *builder.plot_tuning_history(),
        *_plot_degree_distributions(results),
    ]
    counts = Counter[str]()
    for index, plot in enumerate(plots):  # titles that differ only in symbols need distinct files
        counts[plot.name] += 1
        if counts[plot.name] > 1:
            plots[index] = plot._replace(title=f"{plot.title} ({counts[plot.name]})")
    return plots


@dataclass(frozen=True)
class _PlotBuilder:
    results: Results
    rankers: list[RankerResult]
    """The rankers to draw, from best to worst."""
    contenders: list[str]
    """The labels that set the scale of the plots of test scores."""

    @property
    def metric(self) -> str:
        return self.results.main_metric

    def plot_sweeps(self) -> Iterator[Plot]:
        scores = {ranker.label: ranker.metrics[self.metric] for ranker in self.rankers}
        sweeps: dict[tuple[str, str], list[tuple[Any, Score]]] = defaultdict(list)
        for row in self.results.settings.rankers:
            if row.series and (score := scores.get(row.label)) and score.mean is not None:
                value = row.params.get(row.series.parameter)
                sweeps[row.series.name, row.series.parameter].append((value, score))
        for (name, parameter), points in sweeps.items():
            if all(isinstance(value, int | float) for value, _ in points):
                points.sort(key=lambda point: point[0])
            means, spreads = (
                [getattr(s, key) or 0 for _, s in points] for key in ("mean", "spread")
            )
            line = Series("", range(len(points)), means, 0, errors=spreads * any(spreads))
            y_label = self._label_axis(self.metric) + ", ± standard deviation over runs" * any(
                spreads
            )
            ticks = tuple(format_value(value) for value, _ in points)
            yield Plot("sweep", name, partial(charts.draw_lines, [line], parameter, y_label, ticks))

    def plot_differences(self) -> Iterator[Plot]:
        for metric in dict.fromkeys([self.metric, *self.results.metrics]):
            scores = {ranker.label: ranker.metrics[metric] for ranker in self.rankers}
            yield from self._plot_intervals("differences", metric, scores)
        for by in ("items", "repeats", "newcomers", "new-items"):
            for heading, by_label in group_scores(self.results, by).items():
                scores = {label: row.get(self.metric, Score()) for label, row in by_label.items()}
                yield from self._plot_intervals(by, f"{self.metric} on {heading}", scores)

    def _plot_intervals(self, section: str, title: str, scores: dict[str, Score]) -> Iterator[Plot]:
        rows = []
        for ranker in self.rankers:
            score, label = scores[ranker.label], ranker.label
            d = score.difference
            if d and d.mean is not None and d.low is not None and d.high is not None:
                style = FAMILY_ORDER.index(get_family(ranker))
                flags = get_significant_sign(score) != 0, label in self.contenders
                rows.append(IntervalBar(label, d.mean, d.low, d.high, style, *flags))
        if rows:
            axis = f"{self._label_axis(title)}, minus that of {self.results.baseline}"
            yield Plot(section, title, partial(charts.draw_intervals, rows, axis))

    def plot_fit_time(self) -> Iterator[Plot]:
        sign = self.results.metrics[self.metric].sign
        values = {
            ranker.label: (max(ranker.fit_seconds or 0, _MIN_SECONDS), mean)
            for ranker in self.rankers
            if (mean := ranker.metrics[self.metric].mean) is not None
        }
        points = []
        for label, (seconds, mean) in values.items():
            others = (other for other in values.values() if other != (seconds, mean))
            is_dominated = any(t <= seconds and sign * (m - mean) >= 0 for t, m in others)
            text = f"{format_number(mean)}, {format_seconds(seconds)} s"
            flags = not is_dominated, label in self.contenders
            points.append(TimedPoint(label, seconds, mean, text, *flags))
        if points:
            axes = "fit time (s)", self._label_axis(self.metric)
            yield Plot("time", self.metric, partial(charts.draw_front, points, *axes))

    def plot_cutoffs(self) -> Iterator[Plot]:
        finished = self.results.finished
        for name in list(dict.fromkeys(name for r in finished for name in r.curves))[:2]:
            curves = {ranker.label: ranker.curves.get(name, {}) for ranker in finished}
            yield from self._plot_relative("cutoffs", curves, "k", f"{name}@k", "log")

    def plot_activity(self) -> Iterator[Plot]:
        groups = self.results.data.activity
        curves = {
            ranker.label: {
                index: score.mean
                for index, group in enumerate(groups)
                if (score := ranker.by_activity.get(group.name, {}).get(self.metric))
                if score.mean is not None
            }
            for ranker in self.results.finished
        }
        ticks = tuple(group.name.replace(" to ", "–") for group in groups)
        if len(groups) > 1:
            yield from self._plot_relative("activity", curves, "items per user", self.metric, ticks)

    def plot_attribute(self, attribute: AttributeSummary) -> Iterator[Plot]:
        lines, bars, section = {}, [], f"by {attribute.name}"
        for ranker in self.rankers:
            label, result = ranker.label, ranker.by_attribute[attribute.name]
            points = [
                (index, score.mean, score.high - score.mean)
                for index, group in enumerate(attribute.groups)
                if (score := result.scores.get(group.name, {}).get(self.metric))
                if score.mean is not None and score.high is not None
            ]
            if points and label in self.contenders:
                indices, means, margins = zip(*points, strict=True)
                lines[label] = Series(label, indices, means, 0, errors=margins)
            if gap := result.largest_gap.get(self.metric):
                style, bounds = (
                    FAMILY_ORDER.index(get_family(ranker)),
                    (gap.low or 0, gap.high or 0),
                )
                bars.append(IntervalBar(label, gap.mean or 0, *bounds, style, gap.p < ALPHA, True))
        names = [f"{group.name} ({group.size:,})" for group in attribute.groups]
        axis = f"{self._label_axis(self.metric)} by {attribute.name}"
        for suffix, series in self._divide_lines(lines):
            draw = partial(charts.draw_groups, names, series, axis)
            yield Plot(section, self.metric + suffix, draw)
        if bars:
            draw = partial(charts.draw_intervals, bars, f"{axis}, best group minus worst")
            yield Plot(section, f"largest gap in {self.metric}", draw)

    def plot_splits(self) -> Iterator[Plot]:
        split_count, noun = len(self.results.data.splits), get_split_noun(self.results)
        if split_count == 1:
            return
        curves = {
            ranker.label: {
                split + 1: mean
                for split in range(split_count)
                if (mean := compute_split_scores(ranker, split)[self.metric].mean) is not None
            }
            for ranker in self.results.finished
        }
        yield from self._plot_relative("splits", curves, noun, self.metric, "integer")

    def _plot_relative(
        self, section: str, curves: dict[str, _Curve], x_label: str, title: str, scale: AxisScale
    ) -> Iterator[Plot]:
        """Draw the contenders in percent of the reference, since their curves are nearly equal."""
        reference, y_label = self.results.baseline, self._label_axis(title)
        base = curves.get(reference, {})
        if base and min(base.values()) > 0 and set(self.contenders) != {reference}:
            y_label += f", % above {reference}"
            curves = {
                label: {x: 100 * (y / base[x] - 1) for x, y in curve.items() if x in base}
                for label, curve in curves.items()
            }
        lines = {x: _to_series(x, curves[x]) for x in self.contenders if curves.get(x)}
        yield from self._plot_panels(section, title, lines, x_label, y_label, scale)

    def plot_learning_curves(self) -> Iterator[Plot]:
        lines = {
            ranker.label: _to_series(ranker.label, trial.curve)
            for ranker in self.rankers
            for trial in _get_first_search(ranker)
            if trial.chosen and trial.curve
        }
        title = f"validation {self.metric}"
        yield from self._plot_panels(
            "learning", title, lines, "epoch", self._label_axis(title), "integer"
        )

    def plot_logged_metrics(self) -> Iterator[Plot]:
        logged = {ranker.label: ranker.fits[0].logged_metrics for ranker in self.rankers}
        names = dict.fromkeys(name for curves in logged.values() for name in curves)
        for name in sorted(names, key=lambda name: name != "loss")[:_MAX_LOGGED_METRICS]:
            lines = {
                k: _to_series(k, curves[name]) for k, curves in logged.items() if curves.get(name)
            }
            title, is_positive = f"training {name}", all(min(x.y) > 0 for x in lines.values())
            yield from self._plot_panels(
                "logged", title, lines, "epoch", title, "integer", log_y=is_positive
            )

    def plot_tuning_history(self) -> Iterator[Plot]:
        select_best = max if self.results.metrics[self.metric].higher_is_better else min
        lines = {}
        for ranker in self.rankers:
            trials = _get_first_search(ranker)
            complete, pruned = (
                [
                    (t.number + 1, t.value)
                    for t in trials
                    if t.status == status and t.value is not None
                ]
                for status in ("ok", "pruned")
            )
            if len(trials) > 1 and complete:
                numbers = range(complete[0][0], trials[-1].number + 2)
                best = [select_best(y for x, y in complete if x <= number) for number in numbers]
                lines[ranker.label] = Series(ranker.label, numbers, best, 0, complete, pruned)
        title = f"validation {self.metric}"
        y_label = f"best {self._label_axis(title)} so far"
        yield from self._plot_panels(
            "tuning", title, lines, "trial", y_label, "integer", has_steps=True
        )

    def _plot_panels(
        self, section: str, title: str, lines: dict[str, Series], *axes: Any, **options: Any
    ) -> Iterator[Plot]:
        """Divide `lines` among panels. `axes` and `options` are passed to `draw_lines`."""
        for suffix, series in self._divide_lines(lines):
            draw = partial(charts.draw_lines, series, *axes, **options)
            yield Plot(section, title + suffix, draw)

    def _divide_lines(self, lines: dict[str, Series]) -> Iterator[tuple[str, list[Series]]]:
        """Yield the suffix of each panel's title, and its lines with their styles."""
        # Panels are assigned before rankers without a line are dropped, so that each ranker has the
        # same style in every plot.
        labels, reference = {ranker.label for ranker in self.rankers}, self.results.baseline
        assigned = _assign_panels([r for r in select_rankers([self.results]) if r.label in labels])
        drawn = (
            {r.label: n for n, r in enumerate(panel) if r.label in lines} for panel in assigned
        )
        panels = [styles for styles in drawn if styles]
        for number, styles in enumerate(panels, 1):
            families = join_names(list(dict.fromkeys(get_family(self.results[x]) for x in styles)))
            if len(panels) > 1 and reference in lines:  # makes the panels comparable
                styles[reference] = charts.REFERENCE_STYLE
            series = [lines[label]._replace(style_index=style) for label, style in styles.items()]
            yield f", {number} of {len(panels)}: {families}" * (len(panels) > 1), series

    def _label_axis(self, metric: str) -> str:
        """Mark sampled metrics and synthetic data, since a saved plot has no caption."""
        marks = ["sampled"] * bool(self.results.settings.candidates)
        marks += ["synthetic"] * self.results.data.synthetic
        return f"{metric} ({', '.join(marks)})" if marks else metric


def _to_series(label: str, curve: _Curve) -> Series:
    return Series(label, [*curve], [*curve.values()], 0)


def _plot_degree_distributions(results: Results) -> Iterator[Plot]:
    data = results.data
    counts = {"users": data.items_per_user, "items": data.users_per_item}
    series = [Series(k, [*c], [*c.values()], n) for n, (k, c) in enumerate(counts.items()) if c]
    if series:
        axes = ("interactions (x)", "count with at least x")
        draw = partial(charts.draw_lines, series, *axes, "log", log_y=True)
        yield Plot("data", "users and items", draw)


def _assign_panels(rankers: list[RankerResult]) -> list[list[RankerResult]]:
    """Divide `rankers` among panels, keeping a family together if it fits in one."""
    panels: list[list[RankerResult]] = []
    for _, group in groupby(rankers, get_family):
        members = list(group)
        if not panels or len(panels[-1]) + len(members) > _MAX_PANEL_LINES:
            panels.append([])
        for member in members:
            if len(panels[-1]) == _MAX_PANEL_LINES:
                panels.append([])
            panels[-1].append(member)
    return panels


def _get_first_search(ranker: RankerResult) -> list[Trial]:
    """Return the trials of the first run on the first split, in order."""
    return sorted(
        (t for t in ranker.trials if t.split == t.run == 0), key=lambda trial: trial.number
    )
