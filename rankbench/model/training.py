"""Fit rankers in the current process, with seeding, thread limits, timing and epoch callbacks."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import fields, replace
from importlib import import_module
from statistics import fmean

import numpy as np
from threadpoolctl import threadpool_limits

from rankbench.base.context import Context
from rankbench.base.ranker import Ranker, select_device
from rankbench.data.interactions import Interactions
from rankbench.model.model import LoggedMetrics, Model
from rankbench.runtime.stopwatch import Stopwatch

EpochCallback = Callable[[int, int], bool | None]
"""Receives the completed and the total number of epochs, and returns True to stop training."""


def fit_model(
    ranker: Ranker,
    train: Interactions,
    seed: int,
    threads: int,
    device: str | None = None,
    stop_after: int | None = None,
    after_epoch: EpochCallback = lambda done, total: False,
) -> Model:
    """Train until the last epoch, epoch `stop_after`, or until `after_epoch` returns True."""

    def should_stop(done: int, total: int) -> bool:
        return after_epoch(done, total) or done >= (stop_after or math.inf)

    return fit_models([ranker], train, seed, threads, device, [should_stop])[0]


def fit_models(
    rankers: Sequence[Ranker],
    train: Interactions,
    seed: int,
    threads: int,
    device: str | None,
    callbacks: Sequence[EpochCallback],
) -> list[Model]:
    """Fit one ranker, or several of one class with `fit_together`.

    Each ranker has its own callback. The time is divided in proportion to the rankers' epochs.
    """
    # The arrays are read-only, but an assignment such as `matrix.data = ...` would affect later
    # fits. The fields of a subclass may refer to held-out data, so they are not copied.
    values = {field.name: getattr(train, field.name) for field in fields(Interactions)}
    for name in ("item_features", "user_features"):
        values[name] = values[name] and replace(values[name])  # without its cached matrix
    train_copy = Interactions(**values | {"matrix": copy(train.matrix)})
    # Importing Torch is not training time, and threadpoolctl limits only loaded libraries.
    for module in rankers[0].requires():
        import_module(module)
    stopwatch = Stopwatch()
    recorders = [_EpochRecorder(callback, stopwatch) for callback in callbacks]
    contexts = [
        recorder.create_context(seed, threads, select_device(ranker, device))
        for ranker, recorder in zip(rankers, recorders, strict=True)
    ]
    with threadpool_limits(threads), stopwatch:
        if len(rankers) == 1:
            rankers[0].fit(train_copy, contexts[0])
        else:
            type(rankers[0]).fit_together(rankers, train_copy, contexts)
    weights = [max(recorder.epoch_count, 1) for recorder in recorders]
    return [
        Model(ranker, train, stopwatch.seconds * weight / sum(weights), recorder.compute_means())
        for ranker, recorder, weight in zip(rankers, recorders, weights, strict=True)
    ]


class _EpochRecorder:
    """The hooks of one `Context`. Epochs are counted across all stages of a ranker's training."""

    def __init__(self, callback: EpochCallback, stopwatch: Stopwatch) -> None:
        self.epoch_count = 0
        self._callback, self._stopwatch = callback, stopwatch
        self._values: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))

    def create_context(self, seed: int, threads: int, device: str) -> Context:
        rng = np.random.default_rng(seed)
        return Context(rng, threads, self._end_epoch, device, self._record_metrics)

    def compute_means(self) -> LoggedMetrics:
        return {
            name: {epoch: fmean(values) for epoch, values in epochs.items()}
            for name, epochs in self._values.items()
        }

    def _end_epoch(self, done: int, total: int) -> bool:
        self.epoch_count += 1
        with self._stopwatch.pause_timer():
            return bool(self._callback(self.epoch_count, total + self.epoch_count - done))

    def _record_metrics(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            if math.isfinite(value):  # JSON has no NaN
                self._values[name][self.epoch_count + 1].append(value)
