"""Time SGD training on a GPU, and compare its quality with the CPU's.

    python benchmarks/gpu_training.py [PART...] [--data NAME...]
    python benchmarks/gpu_training.py sasrec --device cpu --data ml-100k      a check without a GPU

`benchmarks/gpu.py` runs it too. Times are of whole fits, from arrays in host memory to factors in
host memory. Quality is NDCG@10 on the validation set.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
import yaml
from eager_sasrec import create_epoch_function
from measurement import SOURCES
from scipy.sparse import csr_matrix
from timing import measure_median_seconds
from validation import load_holdout, load_next_item_holdout

from rankbench import Context
from rankbench.base.registry import find_ranker
from rankbench.evaluation.evaluate import evaluate

EPOCHS, TRIAL_COUNT, SEED_COUNT, REPEATS = 100, 30, 3, 3
THREADS = psutil.cpu_count(logical=False)
FUSED_RANKERS = ["bpr", "bpr-dns", "warp", "logistic-mf", "softmax-mf", "listmle", "lambdarank"]
TORCH_RANKERS = [
    ("lightgcn", {}),
    ("neumf", {}),
    ("mult-vae", {}),
    ("softmax-mf", {"full": True}),
    ("bpr", {"backend": "torch", "sampler": "popularity"}),
    ("bpr", {"backend": "torch", "sampler": "adaptive"}),
]
SASREC_SETTINGS = {
    "Defaults": {},
    "Full softmax, length 200": {"loss": "softmax", "max_length": 200},
    "The same, 128 rows a step": {"loss": "softmax", "max_length": 200, "batch_size": 128 * 200},
}


def measure_gpu_seconds(function: Callable[[], object], repeats: int) -> float:
    """Return the median duration of `repeats` calls after one warm-up call."""

    def call_and_synchronize() -> None:
        function()
        torch.cuda.synchronize()

    call_and_synchronize()
    return measure_median_seconds(call_and_synchronize, repeats)


def fit_ranker(name: str, data: str, seed: int = 0, **params):
    ranker = find_ranker(name)(**params)
    ranker.fit(load_holdout(data).train, Context(np.random.default_rng(seed), THREADS))
    return ranker


def time_bpr(data: str) -> str:
    """Time equal numbers of triples and of columns; implicit adds a column for the bias.

    implicit runs with and without `verify_negative_samples`. The ratio uses the faster setting.
    """
    from implicit.gpu.bpr import BayesianPersonalizedRanking

    matrix = csr_matrix(load_holdout(data).train.matrix, copy=True)

    def fit_implicit(verify: bool) -> None:
        model = BayesianPersonalizedRanking(63, iterations=EPOCHS, verify_negative_samples=verify)
        model.fit(matrix, show_progress=False)

    fits = [partial(fit_ranker, "bpr", data, factors=64, epochs=EPOCHS, device="cuda")]
    fits += [partial(fit_implicit, verify) for verify in (True, False)]
    rates = [EPOCHS * matrix.nnz / measure_gpu_seconds(fit, REPEATS) / 1e9 for fit in fits]
    cells = " | ".join(f"{rate:.2f}" for rate in rates)
    return f"| {data} | {cells} | {rates[0] / max(rates[1:]):.1f} |"


def compare_quality(data: str, name: str, params: dict) -> str:
    """Report the range of NDCG@10 over the seeds, and assert that a GPU fit is deterministic."""
    cells, holdout = [], load_holdout(data)
    users = holdout.users[:500]
    expected = fit_ranker(name, data, device="cuda", **params).score(users)
    for device in ("cuda", "cpu"):
        values, seconds = [], []
        for seed in range(SEED_COUNT):
            start = time.perf_counter()
            ranker = fit_ranker(name, data, seed, device=device, **params)
            seconds.append(time.perf_counter() - start)
            values.append(evaluate(ranker, holdout, ["ndcg@10"], THREADS).compute_mean("ndcg@10"))
            if (device, seed) == ("cuda", 0):
                np.testing.assert_array_equal(ranker.score(users), expected)
        cells += [f"{min(values):.4f} to {max(values):.4f}", f"{statistics.median(seconds):.2f}"]
    label = " ".join([f"`{name}`", *(f"{key}: {value}" for key, value in params.items())])
    return f"| {' | '.join([label, data, *cells])} |"


def compare_fused_rankers(data: str) -> Iterator[str]:
    for name in FUSED_RANKERS if data == "ml-1m" else FUSED_RANKERS[:2]:
        yield compare_quality(data, name, {})


def compare_torch_rankers() -> Iterator[str]:
    for name, params in TORCH_RANKERS:
        yield compare_quality("ml-100k", name, params)


def time_trials() -> Iterator[str]:
    """Time `bpr-dns` on ML-1M: fits of equal size, and `rankbench run` with the default search."""
    cls, train = find_ranker("bpr-dns"), load_holdout("ml-1m").train

    def fit_trials(count: int) -> None:
        rates = np.geomspace(0.08, 0.02, count)
        rankers = [cls(device="cuda", learning_rate=rate) for rate in rates]
        cls.fit_together(rankers, train, [Context() for _ in rankers])

    def run_search(count: int) -> None:
        rankers = [{"ranker": "bpr-dns", "params": {"device": "cuda"}}]
        spec = {"data": {"dataset": "ml-1m"}, "tune": {"trials": count}, "runs": 1}
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "spec.yaml")
            path.write_text(yaml.safe_dump(spec | {"rankers": rankers}))
            command = ["rankbench", "run", path, "--out", Path(directory, "out")]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    for label, function in (("Fits at the default size", fit_trials), ("`run`", run_search)):
        one, many = (measure_gpu_seconds(partial(function, count), 1) for count in (1, TRIAL_COUNT))
        yield f"| {label} | {one:.3f} | {many:.3f} | {many / one:.1f} |"


def time_sasrec(data: str, device: str, label: str) -> str:
    """Time an epoch after the first, with equal targets and steps, and check determinism."""
    holdout, epoch_ends = load_next_item_holdout(data), []
    params = SASREC_SETTINGS[label] | {"epochs": REPEATS + 1, "device": device}
    ranker, repeated = (find_ranker("sasrec")(**params) for _ in range(2))

    def record_time(*_) -> None:
        epoch_ends.append(time.perf_counter())  # reading the epoch's loss has synchronized

    ranker.fit(holdout.train, Context(threads=THREADS, after_epoch=record_time))
    repeated.fit(holdout.train, Context(threads=THREADS))
    np.testing.assert_array_equal(repeated.user_factors, ranker.user_factors)
    ndcg = evaluate(ranker, holdout, ["ndcg@10"], THREADS).compute_mean("ndcg@10")
    ours = statistics.median(np.diff(epoch_ends))
    step_count = len(ranker.create_batches(ranker.resolve_batch_size(holdout.train)))
    train_epoch = create_epoch_function(holdout.train, ranker, step_count)
    eager = statistics.median(timeit.repeat(train_epoch, repeat=REPEATS + 1, number=1)[1:])
    return f"| {label} | {ours:.3f} | {eager:.3f} | {eager / ours:.1f} | {ndcg:.4f} |"


PARTS = ["bpr", "quality", "torch", "trials", "sasrec"]


def run_benchmarks(datasets: list[str], parts: list[str] = PARTS, device: str = "cuda") -> None:
    """Print a Markdown table for each part."""
    quality_header = ["Ranker", "Data", "GPU NDCG@10", "Seconds", "CPU NDCG@10", "Seconds"]
    tables = {
        "bpr": (
            ["Data", "Billion triples a second", "implicit", "implicit, unchecked", "Ratio"],
            map(time_bpr, datasets),
        ),
        "quality": (
            quality_header,
            (row for data in datasets for row in compare_fused_rankers(data)),
        ),
        "torch": (quality_header, compare_torch_rankers()),
        "trials": (["Seconds", "1 trial", f"{TRIAL_COUNT} trials", "Ratio"], time_trials()),
        "sasrec": (
            [f"`sasrec` on {datasets[0]}", "Seconds an epoch", "Eager Torch", "Ratio", "NDCG@10"],
            map(partial(time_sasrec, datasets[0], device), SASREC_SETTINGS),
        ),
    }
    for header, rows in map(tables.get, parts):
        print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
        for row in rows:
            print(row, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    parser.add_argument("--data", nargs="+", choices=SOURCES, default=["ml-1m", "gowalla", "large"])
    parser.add_argument("--device", default="cuda", help="for the sasrec part")
    options = parser.parse_args()
    run_benchmarks(options.data, options.parts or PARTS, options.device)
