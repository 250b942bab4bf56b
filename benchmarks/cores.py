"""Measure the speed-up of all CPU cores over one core.

    python benchmarks/cores.py [bpr] [evaluation] [study] [schedule] [--cores N...]

Leave the machine otherwise idle. Each ratio is relative to the first value of --cores. `schedule`
replaces the study's fits by sleeps, so it can simulate more cores than the machine has.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from loky import cpu_count
from timing import measure_median_seconds
from validation import ACCURACY, load_holdout

import rankbench
from rankbench.evaluation.evaluate import Evaluation, evaluate
from rankbench.experiment.executors.process import WorkerProcess
from rankbench.experiment.jobs.job import JobResult

STUDY = {
    "data": {"dataset": "ml-100k"},
    "tune": {"trials": 12},
    "runs": 3,
    "rankers": ["bpr", "bpr-dns", "warp", "logistic-mf", "softmax-mf", "ials"],
}


@cache
def fit_model():
    return rankbench.fit("bpr", load_holdout("large").train, factors=64, epochs=10).ranker


def time_bpr(core_count: int, repeats: int) -> float:
    """Time ten epochs on the large set."""
    fit_model()  # compiles the kernels
    train = load_holdout("large").train
    return measure_median_seconds(
        lambda: rankbench.fit("bpr", train, factors=64, epochs=10, threads=core_count), repeats
    )


def time_evaluation(core_count: int, repeats: int) -> float:
    """Time all accuracy metrics on the large set."""
    ranker, holdout = fit_model(), load_holdout("large")
    evaluate(ranker, holdout, ACCURACY, cpu_count())  # compiles the kernels
    return measure_median_seconds(lambda: evaluate(ranker, holdout, ACCURACY, core_count), repeats)


def run_spec(spec: dict, core_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "study.yaml")).write_text(json.dumps(spec))
        options = ["--out", Path(directory, "out"), f"--threads={core_count}"]
        subprocess.run(["rankbench", "run", path, *options], check=True, capture_output=True)


def time_study(core_count: int, repeats: int) -> float:
    """Time `rankbench run`, which chooses its workers."""
    run_spec(STUDY | {"tune": {"trials": 1}, "runs": 1}, cpu_count())  # compiles the kernels
    return measure_median_seconds(lambda: run_spec(STUDY, core_count), repeats)


def time_schedule(core_count: int, repeats: int) -> float:
    """Time a study whose jobs sleep for 0.2 to 3 s, with the real planning, tuning and queues.

    It has one row on each of three data sets, which is too few jobs for any one of them.
    """
    durations = []

    def sleep_through_job(worker, job, *_):
        rng = random.Random(json.dumps([job.params, job.seed]))
        durations.append(0.2 * 15 ** rng.random())
        time.sleep(durations[-1] * (core_count > 1))  # for one core, the sum is added instead
        if job.step.kind == "trial":
            return JobResult("ok", value=rng.random())
        evaluation = Evaluation(np.arange(50), {"ndcg@10": np.full(50, rng.random())})
        return JobResult("ok", evaluation=evaluation)

    data = {"dataset": "synthetic", "synthetic": {"users": 50, "items": 100}}
    spec = {"datasets": [{"name": name, "data": data} for name in "abc"], "metrics": ["ndcg@10"]}
    spec |= {"tune": {"trials": 24}, "rankers": ["item-knn"]}
    with (
        patch.object(WorkerProcess, "execute_job", sleep_through_job),
        patch.object(WorkerProcess, "start_process"),
    ):
        seconds = measure_median_seconds(lambda: rankbench.run(spec, threads=core_count), repeats)
    return seconds + sum(durations) / repeats * (core_count == 1)


BENCHMARKS = {
    "bpr": time_bpr,
    "evaluation": time_evaluation,
    "study": time_study,
    "schedule": time_schedule,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=BENCHMARKS, help="default: all")
    parser.add_argument("--cores", nargs="+", type=int, default=[1, cpu_count()])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"| Work | Cores | Seconds | Ratio |\n{'|---' * 4}|")
    for part in options.parts or BENCHMARKS:
        baseline = None
        for core_count in options.cores:
            seconds = BENCHMARKS[part](core_count, options.repeats)
            baseline = baseline or seconds
            print(
                f"| {part} | {core_count} | {seconds:.3g} | {baseline / seconds:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
