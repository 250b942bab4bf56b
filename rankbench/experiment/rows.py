"""Aggregate the outcomes of one ranker's runs into its row."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rankbench.base.search_space import SearchDimension
from rankbench.data.digest import compute_digest
from rankbench.evaluation.ranks import Values
from rankbench.evaluation.statistics import compute_nanmean
from rankbench.experiment.jobs.job import Job, JobResult
from rankbench.experiment.listener import Step
from rankbench.experiment.plan import RunOutcome
from rankbench.results.data_summary import EvaluatedUsers
from rankbench.results.privacy import anonymize_message, redact_paths
from rankbench.results.records import AttributeResult, Score
from rankbench.results.schema import FitRecord, RankerResult, SearchRecord, Trial
from rankbench.results.scores import (
    Measurements,
    to_finite_or_none,
)
from rankbench.spec.stored_paths import encode_values

ColumnKey = tuple[str, str, str]
"""A field of `RankerResult`, a group within it (or "" for `metrics`), and a metric."""


class _UserMeans:
    """Each user's mean in each run, over the splits that give that user a value."""

    def __init__(self) -> None:
        self._sums: dict[int, Any] = defaultdict(float)
        self._counts: dict[int, Any] = defaultdict(int)
        self._fit_means: dict[tuple[int, int], float] = {}

    def add_values(self, step: Step, values: Values) -> None:
        is_defined = ~np.isnan(values)
        self._sums[step.run] += np.where(is_defined, values, 0)
        self._counts[step.run] += is_defined
        self._fit_means[step.split, step.run] = float(compute_nanmean(values))

    def compute_means(self) -> Values:
        """Return an array of shape (runs, users), with NaN for a user without any value."""
        with np.errstate(invalid="ignore"):
            return np.array([self._sums[run] / self._counts[run] for run in sorted(self._sums)])

    @cached_property
    def measurements(self) -> Measurements:
        means = np.array([mean for _, mean in sorted(self._fit_means.items())])
        return Measurements(means.reshape(-1, len(self._sums)), self.compute_means())


class RowBuilder:
    """Builds one ranker's row. It sums per-user values, so memory does not grow with the splits."""

    def __init__(
        self, outcome: RunOutcome, users: EvaluatedUsers, metrics: Sequence[str], directory: Path
    ) -> None:
        self._outcome, self._users = outcome, users
        self._metrics, self._directory = metrics, directory
        self.label: str = encode_values(outcome.label, directory)
        self.ranker = outcome.ranker
        self.evaluation_notes: dict[str, None] = {}
        self.jobs: list[Job] = []
        self._fits: list[FitRecord] = []
        self._trials: list[Trial] = []
        self._spaces: list[Mapping[str, SearchDimension]] = []
        self._search_count, self._search_notes = 0, Counter[str]()
        self._exhausted = True
        self._per_user: dict[str, _UserMeans] = defaultdict(_UserMeans)
        self._groups: dict[ColumnKey, _UserMeans] = defaultdict(_UserMeans)
        self.hits: dict[str, _UserMeans] = defaultdict(_UserMeans)
        self.item_totals: dict[str, dict[int, Any]] = defaultdict(lambda: defaultdict(float))
        """By metric and run, each item's sum and count over the splits, of shape (2, items)."""
        self._curves: list[dict[str, dict[int, float]]] = []

    def add_outcome(self, outcome: RunOutcome) -> None:
        """Add the outcome of one or more runs. The first failure becomes the row's status."""
        if not self.is_finished:  # whether a later run has started depends on the workers
            return
        self._outcome = outcome
        self._spaces.append(outcome.space)
        self._trials += map(self._anonymize_trial, outcome.trials)
        self._search_count += 1
        self._search_notes.update(map(redact_paths, outcome.notes))
        self._exhausted &= outcome.exhausted
        for job, result in outcome.fits:
            self._add_fit(job, result)

    @property
    def is_finished(self) -> bool:
        return self._outcome.status == "ok"

    @property
    def run_count(self) -> int:
        return len({fit.run for fit in self._fits})

    @cached_property
    def measurements(self) -> dict[str, Measurements]:
        """The values of each metric. Read it only after the last outcome is added."""
        self._fits.sort(key=lambda fit: (fit.split, fit.run))
        return {metric: self._build_measurements(metric) for metric in self._metrics}

    def _build_measurements(self, metric: str) -> Measurements:
        means = np.array([fit.metrics[metric] for fit in self._fits], float)
        sample = self._per_user[metric].compute_means() if metric in self._per_user else None
        if sample is not None and np.isnan(means).any():
            sample[:] = np.nan  # a mean over only some splits cannot be compared with other rows
        return Measurements(means.reshape(-1, self.run_count), sample)

    @property
    def samples(self) -> dict[str, Values]:
        """The (runs, users) array of each metric that has values by user."""
        return {name: m.sample for name, m in self.measurements.items() if m.sample is not None}

    @property
    def hit_rates(self) -> dict[str, float | None]:
        return {group: values.measurements.score.mean for group, values in self.hits.items()}

    def list_columns(self) -> Iterator[tuple[ColumnKey, Measurements]]:
        """Yield the values of each column in which the row is tested."""
        for metric, measurements in self.measurements.items():
            yield ("metrics", "", metric), measurements
        for group, mask in self._users.groups:
            for metric, sample in self.samples.items():
                means = compute_nanmean(sample[:, mask].T)[None]
                yield ("by_activity", group.name, metric), Measurements(means, sample[:, mask])
        for key, values in self._groups.items():
            yield key, values.measurements

    def build_result(
        self,
        scores: dict[ColumnKey, Score],
        by_attribute: dict[str, AttributeResult],
        main_split: int,
    ) -> RankerResult:
        """Return the row, given its tested score in each column."""
        fields: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
        for (field, group, metric), score in scores.items():
            fields[field][group][metric] = score
        outcome = self._outcome
        return RankerResult(
            label=self.label,
            ranker=encode_values(outcome.ranker, self._directory),
            family=outcome.family,
            status=outcome.status,
            message=anonymize_message(outcome.message),
            code=outcome.code,
            trials=tuple(self._trials),
            exhausted=self._exhausted,
            search={name: self._record_search(name) for name in outcome.space},
            metrics=fields["metrics"][""],
            by_activity=fields["by_activity"],
            by_items=fields["by_items"],
            by_group=fields["by_group"],
            by_attribute=by_attribute,
            **(self._build_details(main_split) if self.is_finished else {}),
        )

    def _build_details(self, main_split: int) -> dict[str, Any]:
        fits = self._fits
        return {
            "params": next(fit.params for fit in fits if fit.split == main_split),
            "fit_seconds": fmean(fit.fit_seconds for fit in fits),
            "evaluate_seconds": fmean(fit.evaluate_seconds for fit in fits),
            "hit_rates": self.hit_rates,
            "curves": {
                name: {
                    k: fmean(curves[name][k] for curves in self._curves)
                    for k in curve
                    if all(k in curves.get(name, ()) for curves in self._curves)
                }
                for name, curve in self._curves[0].items()
            },
            "fits": fits,
            "notes": tuple(self._format_search_notes()),
        }

    def _format_search_notes(self) -> Iterator[str]:
        for note, count in self._search_notes.items():
            is_general = count == self._search_count
            yield note if is_general else f"In {count} of {self._search_count} searches: {note}"

    def _add_fit(self, job: Job, result: JobResult) -> None:
        evaluation = result.evaluation
        assert evaluation is not None
        self.jobs.append(job)
        align_values = partial(self._users.align_values, job.step.split, evaluation.users)
        for metric, values in evaluation.per_user.items():
            self._per_user[metric].add_values(job.step, align_values(values))
        for field, groups in (("by_items", evaluation.by_items), ("by_group", evaluation.by_group)):
            for group, per_user in groups.items():
                for metric, values in per_user.items():
                    self._groups[field, group, metric].add_values(job.step, align_values(values))
        for group, values in evaluation.hits.items():
            self.hits[group].add_values(job.step, align_values(values))
        for metric, totals in evaluation.item_totals.items():
            aligned = self._users.align_item_totals(job.step.split, totals)
            self.item_totals[metric][job.step.run] += aligned
        tables = evaluation.per_user, *evaluation.by_items.values()
        arrays = (values for per_user in tables for values in per_user.values())
        self._curves.append(evaluation.curves)
        self.evaluation_notes |= dict.fromkeys(map(redact_paths, evaluation.notes))
        self._fits.append(
            FitRecord(
                split=job.step.split,
                run=job.step.run,
                seed=job.seed,
                params=encode_values(job.params, self._directory),
                epochs=job.epochs,
                device=result.device,
                threads=result.threads,
                fit_seconds=result.fit_seconds,
                evaluate_seconds=result.evaluate_seconds,
                logged_metrics=result.logged_metrics,
                metrics={
                    metric: to_finite_or_none(evaluation.compute_mean(metric))
                    for metric in self._metrics
                },
                digest=compute_digest(json.dumps([evaluation.overall, evaluation.curves]), *arrays),
            )
        )

    def _record_search(self, name: str) -> SearchRecord:
        """A range covers those of all searches, which may have moved or widened it differently."""
        dimension = self._outcome.space[name]
        if dimension.choices:
            return SearchRecord(choices=encode_values(dimension.choices, self._directory))
        ranges = [space[name] for space in self._spaces] or [dimension]
        low, high = min(x.low for x in ranges), max(x.high for x in ranges)
        return SearchRecord(low=low, high=high, log=dimension.log)

    def _anonymize_trial(self, trial: Trial) -> Trial:
        params = encode_values(trial.params, self._directory)
        return trial.model_copy(
            update={"params": params, "message": anonymize_message(trial.message)}
        )
