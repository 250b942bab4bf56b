"""The hyperparameter search of one run on one split. Its jobs never receive the test set."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rankbench.evaluation.metrics import parse_metric
from rankbench.experiment.jobs.job import Job, JobResult, StoppingRule
from rankbench.experiment.jobs.monitor import compute_pruning_thresholds
from rankbench.experiment.jobs.runner import JobRunner
from rankbench.experiment.listener import Step
from rankbench.experiment.plan import RankerPlan, RunOutcome
from rankbench.results.schema import Trial
from rankbench.spec.experiment import Tune

if TYPE_CHECKING:
    from rankbench.experiment.tuning.proposer import Proposer


class ParameterSearch:
    """Runs trials in batches. A batch depends only on earlier batches, never on their timing."""

    def __init__(self, plan: RankerPlan, split: int, run: int, runner: JobRunner) -> None:
        self._plan, self._split, self._run, self._runner = plan, split, run, runner
        experiment = plan.experiment
        self._tune = experiment.tune or Tune(trials=1, prune=False)
        self._patience = experiment.early_stopping.patience if experiment.early_stopping else None
        self._metric = experiment.main_metric
        self._sign = 1 if parse_metric(self._metric).higher_is_better else -1
        # All trials have the same seed, so that they differ only in their parameters.
        self._seed = derive_seed(experiment.seed, split, run)
        self._points: list[dict[str, Any]] = []
        self._jobs: list[Job] = []
        self._results: list[JobResult] = []
        self._initial_space = self._space = plan.space
        self._proposer: Proposer | None = None

    def run_trials(self) -> tuple[RunOutcome, Job | None]:
        """Return the outcome of the search, and the job of the final fit unless it failed."""
        plan = self._plan
        untuned = replace(plan.create_outcome(), exhausted=True)
        if not plan.trial_count:
            return untuned, self._create_final_job(self._resolve_params({}, "fit"))
        if plan.space:
            size = self._runner.get_data_size("trial", self._split)
            self._initial_space = self._space = plan.adapt_space(size)
        while batch := list(self._create_batch()):
            self._jobs += batch
            self._results += self._runner.run_jobs(batch)

        losses = self._compute_losses()
        best_index = losses.index(min(losses))  # the earliest of equal trials
        trials = tuple(self._build_trial(index, best_index) for index in range(len(losses)))
        params, best = trials[best_index].params, self._results[best_index]
        outcome = replace(plan.create_outcome(), trials=trials, space=self._space)
        if best.status != "ok":
            # The cause is unlikely to be the parameters, and may be gone by the next run.
            for job in self._jobs:
                self._runner.cache.delete_result(job)
            prefix = f"All {len(trials)} trials failed. The first: " if len(trials) > 1 else ""
            return replace(outcome, status="failed", message=prefix + best.message), None
        if not (plan.space or best.trained_epochs or best.tuned_params):  # nothing to stop early
            return untuned, self._create_final_job(self._resolve_params({}, "fit"))
        notes = tuple(self._collect_notes(params))
        outcome = replace(outcome, notes=notes, exhausted=len(trials) < self._tune.trials)
        epochs = best.best_epoch if best.best_epoch != best.trained_epochs else None
        return outcome, self._create_final_job(params, epochs)

    def _resolve_params(self, point: dict[str, Any], kind: str = "trial") -> dict[str, Any]:
        """Defaults are derived from the training set of the step's `kind`."""
        return self._plan.resolve_params(point, self._runner.get_data_size(kind, self._split))

    def _create_final_job(self, params: dict[str, Any], epochs: int | None = None) -> Job:
        step = self._plan.get_fit_step(self._split, self._run)
        return self._plan.create_job(step, params, self._seed, epochs)

    def _create_batch(self) -> Iterator[Job]:
        plan = self._plan
        prunes = self._tune.prune and bool(plan.space)
        thresholds = compute_pruning_thresholds(self._results, self._sign) if prunes else None
        stopping = StoppingRule(self._patience, thresholds)
        self._extend_points()
        for number in range(len(self._results), len(self._points)):
            step = Step(plan.label, "trial", self._split, number, self._run)
            job = plan.create_job(step, self._resolve_params(self._points[number]), self._seed)
            yield replace(job, metrics=(self._metric,), stopping=stopping)

    def _extend_points(self) -> None:
        """Append the points of the next batch. The first point of a search is the defaults."""
        end = min(len(self._results) + self._tune.batch, self._plan.trial_count)
        if not self._points:
            defaults = self._resolve_params({})
            self._points.append({name: defaults[name] for name in self._space})
        elif len(self._points) < end:
            self._widen_space()
        space, files = self._space, self._runner.cache.files
        if point_count := end - len(self._points):
            request = self._points, self._compute_losses(), point_count
            key = [{name: asdict(space[name]) for name in space}, self._seed, *request]
            # Cached, so that a finished search is replayed without Optuna, whatever its version.
            if (points := files.read_value(key)) is None:
                points = self._get_proposer().propose_batch(*request)
                files.write_value(key, points)
            self._points += points

    def _widen_space(self) -> None:
        """Extend each range whose end is near the best point, and append a point out there."""
        losses = self._compute_losses()
        best_index = losses.index(min(losses))
        # Neither a single trial nor a tie shows in which direction the value improves.
        if self._results[best_index].status != "ok" or min(losses) == max(losses):
            return
        best_point = self._points[best_index]
        parameters = self._plan.get_parameters(self._jobs[best_index].params)
        point, space = dict(best_point), dict(self._space)
        for name, old in self._space.items():
            initial = self._initial_space[name]
            space[name] = old.widen_range(best_point[name], initial, parameters[name])
            if space[name] != old:
                point[name] = space[name].find_extension_centre(old)
        if space != self._space:
            self._space, self._proposer = space, None
        if point not in self._points:
            self._points.append(point)

    def _get_proposer(self) -> Proposer:
        from rankbench.experiment.tuning.proposer import Proposer

        self._proposer = self._proposer or Proposer(self._space, self._seed)
        return self._proposer

    def _compute_losses(self) -> list[float]:
        """Return a number for each trial that orders them by status and then by value."""
        return [
            math.pi * ("ok", "pruned", "failed").index(result.status)
            - math.atan(self._sign * (result.value or 0))
            for result in self._results
        ]

    def _build_trial(self, index: int, best_index: int) -> Trial:
        result = self._results[index]
        return Trial(
            split=self._split,
            run=self._run,
            number=index,
            params=self._jobs[index].params | result.tuned_params,
            status=result.status,
            value=result.value,
            curve=result.curve,
            logged_metrics=result.logged_metrics,
            best_epoch=result.best_epoch,
            chosen=index == best_index and result.status == "ok",
            seconds=result.fit_seconds,
            message=result.message,
        )

    def _collect_notes(self, best_params: dict[str, Any]) -> Iterator[str]:
        parameters = self._plan.get_parameters(best_params)
        for name, dimension in self._space.items() if len(self._jobs) > 1 else ():
            if note := dimension.describe_edge(name, best_params[name], parameters[name]):
                yield note
        if error := next(filter(None, (result.score_error for result in self._results)), None):
            yield f"Pruning and early stopping need `score` to work between epochs, but: {error}"
        if failed := [result for result in self._results if result.status == "failed"]:
            counts = f"{len(failed)} of {len(self._jobs)}"
            yield f"{counts} trials failed. The first: {failed[0].message}"


def derive_seed(seed: int, split: int, run: int) -> int:
    """Return the seed of one run on one split, which is the same for every ranker.

    The first is the spec's own seed, so `rankbench.fit` accepts a spec's and a recorded seed alike.
    """
    if split == run == 0:
        return seed
    return int(np.random.SeedSequence(seed, spawn_key=(split, run)).generate_state(1)[0])
