"""Time plugins against the compiled BPR, Torch beside a busy core, and the evaluation of neumf.

    python benchmarks/plugin_speed.py [CASE...] [--data NAME...] [--repeats 5]

It uses two cores, which must otherwise be idle. To compare two versions of rankbench, run it again
with the other checkout on PYTHONPATH.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from measurement import SOURCES

import rankbench as rb
from rankbench.runtime.stopwatch import Stopwatch

THREADS = 2
EPOCHS = {"ml-100k": 50, "ml-1m": 5, "gowalla": 5}
IDEAS = Path(__file__).parents[1] / "configs/study/ideas.py"


class Hinge(rb.LossRanker):
    def loss(self, positive, negatives):
        return (1 - positive[:, None] + negatives).relu().mean(dim=1)


def measure_medians(functions: list[Callable], repeats: int) -> list[float]:
    """Return the median seconds of each function. The calls are interleaved."""

    def measure_call(function: Callable) -> float:
        with Stopwatch() as watch:
            function()
        return watch.seconds

    rounds = [list(map(measure_call, functions)) for _ in range(repeats)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def create_fit(holdout, epochs: int, ranker="bpr", **params) -> Callable:
    fit = partial(rb.fit, ranker, holdout.train, threads=THREADS, factors=64, **params)
    fit(epochs=1)  # compiles the kernels, and imports Torch
    return partial(fit, epochs=epochs)


@contextmanager
def occupy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def time_plugins(holdout, epochs: int, repeats: int) -> str:
    fits = {
        "hinge loss": create_fit(holdout, epochs, Hinge),
        "focal loss": create_fit(holdout, epochs, f"{IDEAS}:FocalLoss"),
        "semi-hard sampler": create_fit(holdout, epochs, sampler=f"{IDEAS}:SemiHardSampler"),
    }
    compiled, *times = measure_medians([create_fit(holdout, epochs), *fits.values()], repeats)
    ratios = (f"{name} {time / compiled:.1f}" for name, time in zip(fits, times, strict=True))
    return f"bpr takes {compiled:.3g} s. Times as long (target: at most 5): {', '.join(ratios)}"


def time_torch(holdout, epochs: int, repeats: int) -> str:
    fit = create_fit(holdout, epochs, backend="torch")
    (idle,) = measure_medians([fit], repeats)
    with occupy_core():
        (busy,) = measure_medians([fit], repeats)
    return f"{idle:.3g} s, and {busy / idle:.2f} times as long beside a busy core (at most 2.2)"


def time_neumf(holdout, epochs: int, repeats: int) -> str:
    model = rb.fit("neumf", holdout.train, epochs=1, threads=THREADS)
    (seconds,) = measure_medians([partial(rb.evaluate, model, holdout, threads=THREADS)], repeats)
    return f"evaluation takes {seconds:.3g} s"


CASES = {"plugins": time_plugins, "torch": time_torch, "neumf": time_neumf}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--data", nargs="+", choices=EPOCHS, default=EPOCHS)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    for data in options.data:
        name, load_options = SOURCES[data]
        holdout = rb.splits(rb.load(name, **load_options), validation=0.1)[0].tuning
        for case in options.cases or CASES:
            result = CASES[case](holdout, EPOCHS[data], options.repeats)
            print(f"{case}, {data}: {result}", flush=True)


if __name__ == "__main__":
    main()
