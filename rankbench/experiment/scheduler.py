"""Run every ranker on every split and run: first the search, then the final fit."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import replace

from rankbench.errors import ParameterError
from rankbench.experiment.jobs.cache import FileCache
from rankbench.experiment.jobs.job import EventCallback, HoldoutProvider, Job, JobResult
from rankbench.experiment.jobs.runner import Executor, JobRunner
from rankbench.experiment.listener import Listener, Step
from rankbench.experiment.plan import RankerPlan, RunOutcome
from rankbench.experiment.tuning.search import ParameterSearch


def run_rankers(
    plans: Sequence[RankerPlan], split_count: int, runner: JobRunner
) -> Generator[RunOutcome]:
    """Yield the outcome of each run in order, and close `runner` at the end.

    As many runs are active as the executor accepts jobs. After a ranker has failed, its remaining
    runs are skipped. A run waits for those that it depends on. They precede it in the pool's
    queue, so they have already started, and waiting cannot deadlock.
    """
    listener = runner.listener
    failed_labels: set[str] = set()

    def execute_run(
        plan: RankerPlan, split: int, run: int, dependencies: list[Future[RunOutcome]]
    ) -> RunOutcome:
        outcome = plan.create_outcome()
        if plan.label not in failed_labels:
            outcome = _tune_and_fit(plan, split, run, runner, [x.result() for x in dependencies])
        if outcome.status == "failed" and plan.label not in failed_labels:
            failed_labels.add(plan.label)
            runner.notify_listener(listener.failed, plan.label, outcome.message)
        runner.skip_steps(plan.get_steps(split, run))
        return outcome

    pool = ThreadPoolExecutor(runner.executor.concurrency)
    try:
        pending = deque(_map_runs(lambda *run: pool.submit(execute_run, *run), plans, split_count))
        for future in as_completed(pending):
            future.result()  # an error such as a full disk is raised without waiting for its turn
            while pending and pending[0].done():
                yield pending.popleft().result()
        runner.notify_listener(listener.stage, "Computing the statistics")
    finally:
        runner.close()
        pool.shutdown(cancel_futures=True)


def run_final_fit(outcome: RunOutcome, job: Job, runner: JobRunner) -> RunOutcome:
    """Run `job`, and return `outcome` with the fit or with its error."""
    (result,) = runner.run_jobs([job])
    if result.evaluation is None:
        return replace(outcome, status="failed", message=result.message)
    return replace(outcome, fits=((job, result),))


def list_planned_steps(plans: Sequence[RankerPlan], split_count: int) -> list[Step]:
    """Return the steps of all runs, assuming that each search uses its whole budget."""
    runs = _list_runs(plans, split_count)
    return [step for plan, split, run in runs for step in plan.get_steps(split, run)]


def find_cached_steps(
    plans: Sequence[RankerPlan], holdouts: HoldoutProvider, files: FileCache
) -> dict[Step, bool]:
    """Replay each run up to its first uncached job, and return whether each step is cached."""
    listener = _CachedStepListener()

    def replay_run(
        plan: RankerPlan, split: int, run: int, dependencies: list[RunOutcome | None]
    ) -> RunOutcome | None:
        with suppress(_CacheMissError):
            if all(dependencies):
                outcome = _tune_and_fit(plan, split, run, runner, list(filter(None, dependencies)))
                # Dependent runs need only the jobs, so the per-user values are freed.
                return replace(outcome, fits=tuple((x, JobResult("ok")) for x, _ in outcome.fits))
        for step in plan.get_steps(split, run):
            listener.steps.setdefault(step, False)
        return None

    with closing(JobRunner(_DryRunExecutor(), holdouts, files, listener)) as runner:
        _map_runs(replay_run, plans, len(holdouts.splits))
    return listener.steps


def _map_runs[T](
    function: Callable[[RankerPlan, int, int, list[T]], T],
    plans: Sequence[RankerPlan],
    split_count: int,
) -> list[T]:
    """Call `function` for each run in order, with its values for the runs that this one needs."""
    values: dict[Step, T] = {}
    for plan, split, run in _list_runs(plans, split_count):
        dependencies = [values[step] for step in plan.list_dependencies(split, run)]
        values[plan.get_fit_step(split, run)] = function(plan, split, run, dependencies)
    return list(values.values())


def _list_runs(plans: Sequence[RankerPlan], split_count: int) -> list[tuple[RankerPlan, int, int]]:
    """Return each plan, split and run. Splits vary slowest, so that one at a time is in memory."""
    return [
        (plan, split, run)
        for split in range(split_count)
        for plan in plans
        for run in range(plan.run_count)
    ]


def _tune_and_fit(
    plan: RankerPlan, split: int, run: int, runner: JobRunner, dependencies: Sequence[RunOutcome]
) -> RunOutcome:
    if failed := next((outcome for outcome in dependencies if not outcome.fits), None):
        message = f"It depends on {failed.label}, which failed."
        return replace(plan.create_outcome(), status="failed", message=message)
    plan = plan.bind_dependencies([job for outcome in dependencies for job, _ in outcome.fits])
    try:
        outcome, final_job = ParameterSearch(plan, split, run, runner).run_trials()
    except ParameterError as error:  # a default cannot be derived for this data
        return replace(plan.create_outcome(), status="failed", message=str(error))
    return run_final_fit(outcome, final_job, runner) if final_job else outcome


class _CacheMissError(Exception):
    """The remaining jobs of a run depend on a result that does not exist yet."""


class _DryRunExecutor(Executor):
    def execute_job(self, job: Job, report: EventCallback) -> JobResult:
        raise _CacheMissError

    def describe_device(self, job: Job) -> str:
        return job.describe_device()


class _CachedStepListener(Listener):
    def __init__(self) -> None:
        self.steps: dict[Step, bool] = {}

    def skipped(self, step: Step) -> None:
        self.steps[step] = True
