"""The threads of a job, and the assignment of jobs to workers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from scripted_runs import InlineExecutor, get_recorded_values

import rankbench as rb
from rankbench.experiment.executors import pool as pool_module
from rankbench.experiment.executors.pool import WorkerPool
from rankbench.experiment.executors.process import ProcessDiedError, WorkerProcess
from rankbench.experiment.executors.processes import ProcessExecutor
from rankbench.experiment.executors.resources import choose_job_threads
from rankbench.experiment.jobs.job import Job, JobResult
from rankbench.experiment.listener import Step
from rankbench.experiment.planner import add_popularity, plan_rankers
from rankbench.spec.loader import load_spec

DATA = {"dataset": "synthetic", "synthetic": {"users": 40, "items": 60}}
EIGHT = [{"ranker": "bpr", "sweep": {"factors": list(range(1, 9))}}]
TUNED = {"rankers": ["bpr", "ease"], "tune": {"trials": 20}}
TIMEOUT = 60


@pytest.mark.parametrize(
    ("spec", "pair_count", "item_count", "expected"),
    [
        ({"rankers": ["bpr"]}, 1000, 100, 16),
        ({"rankers": EIGHT}, 80_000, 1600, 2),
        ({"rankers": EIGHT}, 2_000_000, 4000, 16),
        ({"rankers": ["neumf", *EIGHT]}, 1000, 100, 16),
        ({"rankers": ["bpr"], "runs": 4}, 2_000_000, 4000, 4),
        (TUNED, 1_000_000, 4000, 1),
        (TUNED, 20_000_000, 27_000, 4),
        (TUNED, 1_000_000, 200_000, 16),
    ],
)
def test_the_threads_of_a_job(spec, pair_count, item_count, expected):
    plans = add_popularity(plan_rankers(load_spec({"data": DATA} | spec))[0])
    matrix = SimpleNamespace(nnz=pair_count, shape=(1000, item_count))
    assert choose_job_threads(plans[0], plans, matrix, 16) == expected


def test_jobs_have_the_same_threads_with_any_number_of_workers(workspace):
    workspace.write_plugin("""
        import numba, threadpoolctl
        class Threads(Scripted):
            def train(self, context):
                pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
                counts = {*pools, numba.get_num_threads(), int(os.environ["OMP_NUM_THREADS"])}
                self.test = context.threads / 10 * (counts == {context.threads})
    """)
    options = {"out": None, "threads": 4}
    results = workspace.run("mine.py:Threads", options=options | {"workers": 1}, runs=2)
    fits = results.rankers[0].fits
    assert [(fit.threads, fit.metrics["hit@1"]) for fit in fits] == [(2, pytest.approx(0.2))] * 2
    other = workspace.run("mine.py:Threads", options=options, runs=2)
    assert get_recorded_values(other) == get_recorded_values(results)


@pytest.fixture
def fake_processes(monkeypatch):
    """Replaces what a worker process does by the `execute` attribute of the result."""
    fake = SimpleNamespace(available_bytes=1e12)
    monkeypatch.setattr(pool_module, "_START_UP_SECONDS", 0)
    monkeypatch.setattr(pool_module, "measure_available_memory", lambda: fake.available_bytes)
    monkeypatch.setattr(WorkerProcess, "start_process", lambda *_: None)
    monkeypatch.setattr(
        WorkerProcess, "execute_job", lambda *arguments: fake.execute_job(*arguments)
    )
    return fake


def test_a_study_fills_sixteen_workers_from_several_data_sets(fake_processes):
    """Each data set has eight trials, and none ends before all sixteen have started."""
    barrier, lock = threading.Barrier(16, timeout=TIMEOUT), threading.Lock()

    def execute_job(worker, job, threads, key, holdouts, report):
        if job.step.kind == "trial":
            barrier.wait()
        with lock:
            executor = InlineExecutor()
            executor.set_inputs(holdouts)
            return executor.execute_job(job, report)

    fake_processes.execute_job = execute_job
    # The runs of a deterministic ranker would share their first trial.
    rankers = [{"ranker": "bpr", "params": {"epochs": 1}}]
    spec = {"datasets": [{"name": name, "data": DATA} for name in "ab"], "rankers": rankers}
    study = rb.run(spec | {"tune": {"trials": 4}, "runs": 2}, threads=16, job_threads=1)
    assert [len(results.rankers[0].trials) for results in study.values()] == [8, 8]


def run_jobs(pool, count, on_gpu=False):
    executor = ProcessExecutor(pool)
    executor.set_inputs(None)
    jobs = [
        Job(Step("row", "fit", 0, number), None, {}, 0, (), threads=1) for number in range(count)
    ]
    with closing(pool), ThreadPoolExecutor(count) as threads:
        if on_gpu:
            executor.describe_device(jobs[0])
        return list(threads.map(lambda job: executor.execute_job(job, None), jobs))


@pytest.mark.parametrize("fitting_count", [0, 1, 2])
def test_a_job_fails_for_memory_only_if_it_does_not_fit_alone(fake_processes, fitting_count):
    pool, barrier, attempted = WorkerPool(4, None), threading.Barrier(4, timeout=TIMEOUT), set()

    def execute_job(worker, job, *_):
        if is_first := job.step not in attempted:
            attempted.add(job.step)
            barrier.wait()
        if is_first or len(pool._running) > fitting_count:
            return JobResult("failed", "ease needs 9 GB of memory.", is_repeatable=False)
        return JobResult("ok")

    fake_processes.execute_job = execute_job
    assert {result.status for result in run_jobs(pool, 4)} == {"ok" if fitting_count else "failed"}


def test_the_newest_job_is_repeated_when_memory_runs_low(fake_processes, monkeypatch):
    aborted, attempts, barrier = threading.Event(), [], threading.Barrier(2, timeout=TIMEOUT)

    def abort_job(worker):
        fake_processes.available_bytes, fake_processes.victim = 1e12, worker
        aborted.set()

    def execute_job(worker, job, *_):
        attempts.append(worker)
        if not aborted.is_set():
            if barrier.wait() == 0:
                fake_processes.available_bytes = 1e10
            assert aborted.wait(TIMEOUT)
            if worker is fake_processes.victim:
                raise ProcessDiedError("It ran out of memory.")
        return JobResult("ok")

    fake_processes.execute_job = execute_job
    monkeypatch.setattr(WorkerProcess, "abort_job", abort_job)
    pool = WorkerPool(2, None)
    assert [result.status for result in run_jobs(pool, 2)] == ["ok", "ok"]
    assert (len(attempts), fake_processes.victim) == (3, pool._workers[1])


@pytest.mark.parametrize("on_gpu", [False, True])
def test_scarce_memory_or_a_gpu_allows_one_job_at_a_time(fake_processes, on_gpu):
    def execute_job(worker, job, *_):
        threading.Event().wait(0.02)  # the other jobs are queued meanwhile
        counts.append(len(pool._running))
        return JobResult("ok", device="cuda (H100)")

    fake_processes.execute_job = execute_job
    fake_processes.available_bytes = 1e12 if on_gpu else 5e8
    pool, counts = WorkerPool(4, None), []
    run_jobs(pool, 4, on_gpu)
    assert set(counts) == {1}
