"""Get each job's result from the cache or from an executor, and report the progress."""

import json
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from rankbench.base.data_size import DataSize
from rankbench.experiment.jobs.cache import FileCache, JobCache
from rankbench.experiment.jobs.job import (
    UNKNOWN_DEVICE,
    EventCallback,
    HoldoutProvider,
    Job,
    JobEvent,
    JobResult,
)
from rankbench.experiment.listener import Listener, Step


class Executor(ABC):
    """Executes jobs, usually in other processes."""

    concurrency = 1
    """The number of jobs that it accepts at once."""

    def set_inputs(self, holdouts: HoldoutProvider, files: Iterable[Path] = ()) -> None:
        """Receive the data and the files that the jobs need, before the first job."""
        self.holdouts = holdouts

    @abstractmethod
    def execute_job(self, job: Job, report: EventCallback) -> JobResult:
        """Block until the job has ended, and return its result."""

    def describe_device(self, job: Job) -> str:
        """Return the device on which a worker would compute the job."""
        result = self.execute_job(replace(job, describe_only=True), lambda *_: None)
        return result.device or UNKNOWN_DEVICE

    def close(self) -> None:  # noqa: B027
        """Cancel all jobs, so that `execute_job` raises CancelledError. It is idempotent."""


class JobRunner:
    """Runs batches of jobs. It is thread-safe, and serialises the calls of its listener."""

    def __init__(
        self, executor: Executor, holdouts: HoldoutProvider, files: FileCache, listener: Listener
    ) -> None:
        self.executor, self.listener = executor, listener
        self.cache = JobCache(files, holdouts, executor.describe_device)
        self.get_data_size = cache(
            lambda kind, split: DataSize.from_interactions(holdouts[kind, split].train)
        )
        self._pool = ThreadPoolExecutor(executor.concurrency)
        self._lock = threading.RLock()
        self._announced_steps: set[Step] = set()
        self._warned_labels: set[str] = set()
        self._trial_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._trial_results: dict[str, JobResult] = {}

    def run_jobs(self, jobs: Sequence[Job]) -> list[JobResult]:
        """Return the jobs' results in order. Each is cached as soon as it is available."""
        results = {job.step: result for job in jobs if (result := self.cache.read_result(job))}
        self.skip_steps(results)
        pending = [job for job in jobs if job.step not in results]
        execute = partial(self._execute_job, self._execute_group(pending))
        for job, result in zip(pending, self._pool.map(execute, pending), strict=True):
            results[job.step] = result
        return [results[job.step] for job in jobs]

    def skip_steps(self, steps: Iterable[Step]) -> None:
        """Report as skipped those of `steps` that have not been started or skipped."""
        for step in steps:
            self._announce_step(self.listener.skipped, step)

    def notify_listener[*Arguments](
        self, method: Callable[[*Arguments], None], *arguments: *Arguments
    ) -> None:
        with self._lock:
            method(*arguments)

    def close(self) -> None:
        self.executor.close()
        self._pool.shutdown(cancel_futures=True)

    def _execute_group(self, jobs: Sequence[Job]) -> dict[Step, JobResult]:
        """Fit the trials that run on a GPU together, if the ranker supports it.

        Grouping changes no result, so after any failure the trials simply run separately.
        """
        trials = [job for job in jobs if job.step.kind == "trial" and job.required_modules]
        trials = [job for job in trials if self.cache.get_device(job) != "cpu"]
        trials = [job for job in trials if not job.hash_parameter_files()]
        if len(trials) < 2:
            return {}
        job = replace(trials[0], group=tuple(trial.params for trial in trials))
        report = partial(self._report_event, job.step)
        result = self._pool.submit(self.executor.execute_job, job, report).result()
        group = result.group if result.is_repeatable else {}
        return {trials[index].step: member for index, member in group.items()}

    def _execute_job(self, grouped_results: dict[Step, JobResult], job: Job) -> JobResult:
        step = job.step
        result = grouped_results.get(step) or self._execute_unless_shared(job)
        self.cache.write_snapshot(job, result)
        result = replace(result, snapshot=None)
        self.cache.write_result(job, result)
        if result.status != "failed" and result.message and step.label not in self._warned_labels:
            self._warned_labels.add(step.label)
            self.notify_listener(self.listener.warn, f"{step.label}: {result.message}")
        self._announce_step(self.listener.started, step)
        self.notify_listener(self.listener.finished, step)
        return result

    def _execute_unless_shared(self, job: Job) -> JobResult:
        """The runs of a deterministic ranker share each trial that differs only in its seed."""
        step, report = job.step, partial(self._report_event, job.step)
        if step.kind != "trial" or job.members or not job.code.load_class().deterministic:
            return self.executor.execute_job(self.cache.attach_snapshots(job), report)
        key = json.dumps([step.label, step.split, job.params, repr(job.stopping)], sort_keys=True)
        with self._lock:
            trial_lock = self._trial_locks[key]
        with trial_lock:
            result = self._trial_results.get(key) or self.executor.execute_job(job, report)
            if result.is_repeatable:
                self._trial_results[key] = result
        return result

    def _report_event(self, step: Step, event: JobEvent, done: int, total: int) -> None:
        # `started` is called exactly once, even if a job is retried or a message is lost.
        self._announce_step(self.listener.started, step)
        if event == "compiling":
            self.notify_listener(self.listener.compiling, step)
        elif event != "started":
            self.notify_listener(self.listener.advanced, step, event, done, total)

    def _announce_step(self, method: Callable[[Step], None], step: Step) -> None:
        with self._lock:
            if step not in self._announced_steps:
                self._announced_steps.add(step)
                method(step)
