"""Assign jobs to worker processes, within the machine's threads and memory."""

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from time import monotonic

from rankbench.experiment.executors.process import WorkerProcess
from rankbench.experiment.jobs.job import Job
from rankbench.runtime.memory import measure_available_memory

_POLL_SECONDS = 0.1
_START_UP_SECONDS = 0.7
"""About the time that a process needs to start. Less work than this gains nothing from another."""
_PROCESS_BYTES = 300_000_000
"""The memory that a job is assumed to need until one of its row has been measured."""
_RESERVE_FRACTION = 0.1
_DURATION_SAMPLE_SIZE = 50


@dataclass(eq=False)
class WorkerRequest:
    """One attempt to run a job."""

    owner: object
    """The executor that can cancel the request."""
    job: Job
    holdout_key: Hashable
    threads: int
    slot_count: int
    """How many of the pool's threads it reserves. More than `threads` leaves it more memory."""
    is_on_gpu: bool = False
    was_alone: bool = True
    """Whether no other worker process existed during the attempt."""
    was_preempted: bool = False
    worker: Future[WorkerProcess] = field(default_factory=Future)

    @property
    def row(self) -> Hashable:
        return self.owner, self.job.step.label


class WorkerPool:
    """Worker processes that share `thread_count` threads. They start on demand.

    Parameters
    ----------
    worker_count
        The largest number of jobs at once. None allows one for each thread, but starts a second
        process only for enough work, and runs all GPU jobs in the first.
    first_index
        The number of the first process. A process's number selects its GPU.
    """

    def __init__(self, thread_count: int, worker_count: int | None, first_index: int = 0) -> None:
        self.thread_count, self.worker_count = thread_count, worker_count or thread_count
        self._is_automatic = worker_count is None
        self._workers = [WorkerProcess(first_index + n) for n in range(self.worker_count)]
        self._waiting: list[WorkerRequest] = []
        self._running: dict[WorkerProcess, WorkerRequest] = {}
        """In the order in which they started."""
        self._cancelled_owners: list[object] = []
        self._durations: dict[Hashable, list[float]] = defaultdict(list)
        self._peak_bytes: dict[Hashable, int] = defaultdict(lambda: _PROCESS_BYTES)
        self._reserve_bytes = _RESERVE_FRACTION * measure_available_memory()
        self._growth_time = math.inf if self._is_automatic else 0
        """The time from which further processes may start."""
        self._lock, self._closed = threading.RLock(), threading.Event()
        if self.worker_count > 1:
            threading.Thread(target=self._monitor_workers, daemon=True).start()

    def start_first_process(self) -> None:
        """Start a process ahead of the first job, unless jobs are running already."""
        with self._lock:
            if not self._running:
                self._workers[0].reset_abort()
                self._workers[0].start_process(self.thread_count)

    @contextmanager
    def lease_worker(self, request: WorkerRequest) -> Iterator[WorkerProcess]:
        """Wait for a worker with the request's threads, or raise CancelledError."""
        with self._lock:
            self._growth_time = min(self._growth_time, monotonic() + _START_UP_SECONDS)
            self._waiting.append(request)
            self._dispatch_requests()
        worker, start_time = request.worker.result(), monotonic()
        try:
            yield worker
        finally:
            with self._lock:
                if request.holdout_key:
                    self._durations[request.row].append(monotonic() - start_time)
                del self._running[worker]
                self._dispatch_requests()

    def is_cancelled(self, request: WorkerRequest) -> bool:
        return self._closed.is_set() or request.owner in self._cancelled_owners

    def cancel_requests(self, owner: object) -> None:
        """End the waiting and the running jobs of `owner`, and refuse its later ones."""
        with self._lock:
            self._cancelled_owners.append(owner)
            for worker, request in self._running.items():
                if request.owner is owner:
                    worker.abort_job()
            self._dispatch_requests()

    def free_idle_workers(self) -> None:
        """End the idle processes, which keep a holdout and the memory of their libraries."""
        with self._lock:
            for worker in set(self._workers) - self._running.keys():
                worker.kill_process()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._dispatch_requests()
            for worker in self._workers:  # all exit at once, and only then are they awaited
                worker.request_exit(is_busy=worker in self._running)
        for worker in self._workers:
            worker.await_exit()

    def _dispatch_requests(self) -> None:
        """Start waiting requests in order of priority, until one lacks threads or memory."""
        for request in list(filter(self.is_cancelled, self._waiting)):
            self._waiting.remove(request)
            request.worker.cancel()
        for request in sorted(self._waiting, key=self._get_priority):
            if not (worker := self._select_worker(request)):
                continue
            if self._running and not self._has_capacity(request, worker):
                break  # later requests must not overtake it forever
            self._waiting.remove(request)
            self._running[worker] = request
            if len(self._running) > 1 or any(x.is_started for x in self._workers if x != worker):
                for running in self._running.values():
                    running.was_alone = False
            worker.reset_abort()
            request.worker.set_result(worker)

    def _get_priority(self, request: WorkerRequest) -> tuple[int, float]:
        """Splits go in order, so that few are in memory, and then the longest remaining runs.

        The other order would leave one search running alone at the end.
        """
        durations = self._durations[request.row][-_DURATION_SAMPLE_SIZE:]
        seconds = fmean(durations) * request.job.chain_length if durations else math.inf
        return request.job.step.split, -seconds

    def _select_worker(self, request: WorkerRequest) -> WorkerProcess | None:
        """Return the idle worker that needs the least preparation."""
        is_restricted = self._is_automatic and request.is_on_gpu  # a CUDA context takes memory
        is_restricted |= monotonic() < self._growth_time
        return max(
            (x for x in self._workers[: 1 if is_restricted else None] if x not in self._running),
            key=lambda worker: (
                worker.is_started and worker.threads in (None, request.threads),
                worker.holdout_key == request.holdout_key,
                not worker.is_started,
            ),
            default=None,
        )

    def _has_capacity(self, request: WorkerRequest, worker: WorkerProcess) -> bool:
        requests = self._running | {worker: request}
        if sum(one.slot_count for one in requests.values()) > self.thread_count:
            return False
        growth = sum(max(0, self._peak_bytes[x.row] - w.used_bytes) for w, x in requests.items())
        return measure_available_memory() - growth > self._reserve_bytes

    def _monitor_workers(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            with self._lock:
                for worker, request in self._running.items():
                    used_bytes = worker.measure_memory()
                    self._peak_bytes[request.row] = max(self._peak_bytes[request.row], used_bytes)
                if self._running and measure_available_memory() < self._reserve_bytes:
                    self._abort_job_if_low_on_memory()
                self._dispatch_requests()

    def _abort_job_if_low_on_memory(self) -> None:
        """Stop the newest job, before the system swaps or ends the whole experiment."""
        self.free_idle_workers()
        if len(self._running) > 1 and measure_available_memory() < self._reserve_bytes:
            worker, request = next(reversed(self._running.items()))
            request.was_preempted = True
            worker.abort_job()
