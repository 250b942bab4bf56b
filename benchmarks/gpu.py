"""Test the GPU code on a CUDA device, and time it against implicit's CUDA implementation.

    python benchmarks/gpu.py [PART...] [--data NAME...] [--repeats 5]

It needs `pip install implicit "rmm-cu13==26.4.*"`. Leave the GPU otherwise idle. Times are medians
after one warm-up call, from arrays in host memory. Quality is NDCG@10 on the validation set.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from gpu_training import measure_gpu_seconds, run_benchmarks
from scipy.sparse import csr_matrix
from validation import ACCURACY, load_holdout

from rankbench import Context
from rankbench.base.registry import find_ranker
from rankbench.evaluation.candidates import Candidates
from rankbench.evaluation.evaluate import evaluate
from rankbench.evaluation.top_k import compute_top_k

ALL_METRICS = [*ACCURACY, "coverage@10", "novelty@10", "gini@10"]
TESTS = ["backends/triton", "backends/torch/test_cuda.py", "evaluation/test_gpu.py"]
MAX_EPOCHS, FACTORS, TARGET_RATIO = 10, 64, 2
# alpha and regularization, for rankbench and for implicit. For ML-1M and Gowalla, these are each
# library's best values on the validation set. The large set uses the values of ML-1M.
IALS_SETTINGS = {
    "ml-1m": ((3, 45), (5, 60)),
    "gowalla": ((30, 20), (30, 20)),
    "large": ((3, 45), (5, 60)),
}


@dataclass(frozen=True)
class Timing:
    seconds: float
    description: str


def create_ials(data: str, **params):
    alpha, regularization = IALS_SETTINGS[data][0]
    defaults = {"factors": FACTORS, "alpha": alpha, "regularization": regularization}
    return find_ranker("ials")(**defaults | {"device": "cuda"} | params)


def wrap_factors(user_factors: np.ndarray, item_factors: np.ndarray):
    ranker = find_ranker("ials")(device="cuda")
    ranker.user_factors, ranker.item_factors = np.float32(user_factors), np.float32(item_factors)
    return ranker


def fit_rankbench(data: str, epochs: int, after_epoch=None, **params) -> None:
    ranker = create_ials(data, epochs=epochs, **params)
    context = Context(after_epoch=lambda *_: after_epoch(ranker)) if after_epoch else Context()
    ranker.fit(load_holdout(data).train, context)


@cache
def get_confidences(data: str, alpha: float) -> csr_matrix:
    """implicit's CUDA `fit` ignores its `alpha`, so the matrix is scaled, before the timing."""
    return csr_matrix(load_holdout(data).train.matrix * np.float32(alpha))


def fit_implicit(data: str, epochs: int, after_epoch=None, *, steps: int, dtype: str) -> None:
    from implicit.gpu.als import AlternatingLeastSquares

    alpha, regularization = IALS_SETTINGS[data][1]
    model = AlternatingLeastSquares(
        FACTORS, regularization, dtype=getattr(np, dtype), iterations=epochs, random_state=1
    )
    model.cg_steps = steps

    def report_epoch(*_) -> None:
        after_epoch(wrap_factors(model.user_factors.to_numpy(), model.item_factors.to_numpy()))

    model.fit(get_confidences(data, alpha), False, report_epoch if after_epoch else None)


def compute_ndcg_curve(data: str, fit: Callable[..., None]) -> list[float]:
    """Return NDCG@10 after each epoch."""
    curve = []

    def record_ndcg(ranker) -> None:
        curve.append(evaluate(ranker, load_holdout(data), ["ndcg@10"], 4).compute_mean("ndcg@10"))

    fit(MAX_EPOCHS, record_ndcg)
    return curve


def time_fastest_fit(
    curves: dict[partial, list[float]], target_ndcg: float, repeats: int
) -> Timing:
    """Time each variant with the fewest epochs that reach `target_ndcg`, and return the fastest."""
    timings = []
    for fit, curve in curves.items():
        if epochs := next((n for n, ndcg in enumerate(curve, 1) if ndcg >= target_ndcg), None):
            settings = ", ".join(f"{name} {value}" for name, value in fit.keywords.items())
            description = f"{settings}, {epochs} epochs: {curve[epochs - 1]:.4f}"
            timings.append(Timing(measure_gpu_seconds(partial(fit, epochs), repeats), description))
    unreached = Timing(np.inf, f"does not reach {target_ndcg:.4f}")
    return min(timings, key=lambda t: t.seconds, default=unreached)


def time_ials(data: str, repeats: int) -> Iterator[str]:
    """Measure the time to 99% of the best NDCG@10 that implicit reaches in MAX_EPOCHS."""
    rankbench_fits = [partial(fit_rankbench, data, steps=steps) for steps in (1, 2, 3)]
    implicit_fits = [
        partial(fit_implicit, data, steps=steps, dtype=dtype)
        for steps, dtype in product((1, 2, 3), ("float32", "float16"))
    ]
    curves = [
        {fit: compute_ndcg_curve(data, fit) for fit in fits}
        for fits in (rankbench_fits, implicit_fits)
    ]
    target_ndcg = 0.99 * max(map(max, curves[1].values()))
    yield format_row(
        "ials", data, *(time_fastest_fit(side, target_ndcg, repeats) for side in curves)
    )


@cache
def fit_factors(data: str):
    """Return the fitted ranker for the ranking benchmarks."""
    ranker = create_ials(data)
    ranker.fit(load_holdout(data).train, Context())
    return ranker


def time_top_k(data: str, repeats: int) -> Iterator[str]:
    """Time the top-10 lists of all users, excluding their training items."""
    from implicit.gpu import Matrix
    from implicit.gpu.als import AlternatingLeastSquares

    ranker, holdout = fit_factors(data), load_holdout(data)
    train = csr_matrix(holdout.train.matrix)
    users = np.arange(train.shape[0])

    def recommend_rankbench() -> np.ndarray:
        return compute_top_k(ranker, users, Candidates.from_holdout(holdout), train.shape[1], 10)[1]

    timing, expected = (
        Timing(measure_gpu_seconds(recommend_rankbench, repeats), "float32"),
        recommend_rankbench(),
    )
    for dtype in ("float32", "float16"):
        model, timings = AlternatingLeastSquares(FACTORS, dtype=getattr(np, dtype)), []
        model.user_factors = Matrix(ranker.user_factors.astype(dtype))
        model.item_factors = Matrix(ranker.item_factors.astype(dtype))
        for size in {min(size, len(users)) for size in (4096, 16384, len(users))}:
            batches = [(users[n : n + size], train[n : n + size]) for n in users[::size]]

            def recommend_implicit(model=model, batches=batches) -> list[np.ndarray]:
                return [model.recommend(*batch, N=10)[0] for batch in batches]

            agreement = np.mean(np.concatenate(recommend_implicit()).ravel() == expected)
            description = f"{dtype}, {size:,} users a call: {agreement:.3%} of the entries agree"
            timings.append(Timing(measure_gpu_seconds(recommend_implicit, repeats), description))
        yield format_row("top 10", data, timing, min(timings, key=lambda t: t.seconds))


def time_evaluation(data: str, repeats: int) -> Iterator[str]:
    ranker, holdout = fit_factors(data), load_holdout(data)
    for name, metrics in (("accuracy metrics", ACCURACY), ("all metrics", ALL_METRICS)):
        seconds = measure_gpu_seconds(partial(evaluate, ranker, holdout, metrics, 4), repeats)
        yield format_row("evaluation", data, Timing(seconds, name))


def time_ease(data: str, repeats: int) -> Iterator[str]:
    ranker, holdout = find_ranker("ease")(device="cuda"), load_holdout(data)
    seconds = measure_gpu_seconds(partial(ranker.fit, holdout.train, Context()), repeats)
    yield format_row("ease", data, Timing(seconds, "fit"))
    seconds = measure_gpu_seconds(partial(evaluate, ranker, holdout, ACCURACY, 4), repeats)
    yield format_row("ease", data, Timing(seconds, "accuracy metrics"))


def format_row(work: str, data: str, timing: Timing, peer_timing: Timing | None = None) -> str:
    cells = [f"{t.seconds * 1e3:,.1f} ({t.description})" for t in (timing, peer_timing) if t]
    if peer_timing:
        ratio = peer_timing.seconds / timing.seconds
        cells.append(f"**{ratio:.1f}**" + (", missed" if ratio < TARGET_RATIO else ""))
    return f"| {' | '.join([work, data, *cells, '', ''][:5])} |"


def run_tests() -> None:
    paths = [Path(__file__).parents[1] / "tests" / name for name in TESTS]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *paths], check=True)


BENCHMARKS = {
    "ials": time_ials,
    "top": time_top_k,
    "evaluation": time_evaluation,
    "ease": time_ease,
}
PARTS = ["tests", *BENCHMARKS, "training"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    parser.add_argument("--data", nargs="+", choices=IALS_SETTINGS, default=list(IALS_SETTINGS))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    parts = options.parts or PARTS
    if not torch.cuda.is_available():
        sys.exit("Torch finds no CUDA device.")
    print(f"{torch.cuda.get_device_name()}, Torch {torch.__version__}", flush=True)
    if "tests" in parts:
        run_tests()
    print(f"\n| Work | Data | rankbench, ms | implicit, ms | Ratio |\n{'|---' * 5}|")
    for (part, benchmark), data in product(BENCHMARKS.items(), options.data):
        for row in benchmark(data, options.repeats) if part in parts else ():
            print(row, flush=True)
        torch.cuda.empty_cache()
    if "training" in parts:
        run_benchmarks(options.data)


if __name__ == "__main__":
    main()
