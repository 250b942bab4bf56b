"""Time a fitted model's lists, fold-in and similar items against implicit's, and the command line.

    python benchmarks/serving.py [--data NAME...] [--repeats 5] [--threads 2]

Both sides get the same iALS factors, and are timed alternately through their public API. implicit
works on indices and is given its rows ready-made, whereas rankbench also maps the ids. implicit
gets the faster of one BLAS thread and several.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from measurement import SOURCES
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits
from timing import measure_seconds

import rankbench
from rankbench.base.histories import select_histories

FACTORS, ALPHA, REGULARIZATION = 64, 3, 45
QUERY_COUNT, FOLD_IN_COUNT = 200, 2000


def measure_alternately(functions: list[Callable[[], object]], repeats: int) -> list[float]:
    """Return the median seconds of each function, after one warm-up call."""
    rounds = [list(map(measure_seconds, functions)) for _ in range(repeats + 1)]
    return np.median(rounds[1:], axis=0).tolist()


def call_with_blas_threads(function: Callable[[], object], threads: int) -> None:
    with threadpool_limits(threads, "blas"):
        function()


def compare_tasks(name: str, threads: int, repeats: int) -> Iterator[str]:
    source, options = SOURCES[name]
    data = rankbench.load(source, **options)
    params = {"factors": FACTORS, "alpha": ALPHA, "regularization": REGULARIZATION}
    model = rankbench.fit("ials", data, epochs=4, **params)
    peer = AlternatingLeastSquares(FACTORS, REGULARIZATION, 1 + ALPHA, num_threads=threads)
    peer.user_factors = np.ascontiguousarray(model.ranker.user_factors)
    peer.item_factors = np.ascontiguousarray(model.ranker.item_factors)
    matrix, rng = csr_matrix(data.matrix, copy=True), np.random.default_rng(0)
    all_users, all_items = map(np.arange, matrix.shape)
    users, items = (rng.permutation(ids)[:QUERY_COUNT] for ids in (all_users, all_items))
    rows = [matrix[user] for user in users]
    new_users = rng.permutation(all_users)[:FOLD_IN_COUNT]
    histories, new_rows = select_histories(data, new_users), matrix[new_users]
    histories = replace(histories, user_ids=histories.user_ids + "-new")
    recommend = partial(rankbench.recommend, model, threads=threads)
    find_similar = partial(rankbench.find_similar_items, model, threads=threads)

    expected = peer.recommend(users, matrix[users])[0].ravel()
    assert np.mean(recommend(users=data.user_ids[users]).item == data.item_ids[expected]) > 0.99
    tasks = {
        "One user's top 10": (
            lambda: [recommend(users=user) for user in data.user_ids[users]],
            lambda: [peer.recommend(user, row) for user, row in zip(users, rows, strict=True)],
            len(users),
        ),
        "All users' top 10": (recommend, lambda: peer.recommend(all_users, matrix), 1),
        f"Fold-in and top 10, {len(new_users):,} users": (
            lambda: recommend(history=histories),
            lambda: peer.recommend(new_users, new_rows, recalculate_user=True),
            1,
        ),
        "One item's 10 similar items": (
            lambda: [find_similar(item) for item in data.item_ids[items]],
            lambda: [peer.similar_items(item, 11) for item in items],  # it lists the item itself
            len(items),
        ),
        "All items' 10 similar items": (find_similar, lambda: peer.similar_items(all_items, 11), 1),
    }
    for task, (ours, theirs, count) in tasks.items():
        variants = [partial(call_with_blas_threads, theirs, n) for n in {1, threads}]
        overhead = partial(call_with_blas_threads, lambda: None, 1)
        our_time, limit_time, *times = measure_alternately([ours, overhead, *variants], repeats)
        our_ms, peer_ms = (1e3 * seconds / count for seconds in (our_time, min(times) - limit_time))
        yield f"| {task} | {name} | {our_ms:.4g} | {peer_ms:.4g} | {peer_ms / our_ms:.1f} |"


def time_command(repeats: int) -> str:
    with tempfile.TemporaryDirectory() as directory:
        rankbench.fit("bpr", rankbench.load("ml-1m"), factors=FACTORS, epochs=10).save(directory)
        commands = (
            [Path(sys.executable).with_name("rankbench"), "recommend", directory, "--user", "1"],
            [sys.executable, "-c", "import numpy, scipy.sparse, numba"],
        )
        calls = [partial(subprocess.run, one, check=True, capture_output=True) for one in commands]
        ours, imports = measure_alternately(calls, 3 * repeats)
    return f"recommend MODEL --user: {ours:.2f} s; imports: {imports:.2f} s; {ours / imports:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="*", choices=SOURCES, default=["ml-1m", "gowalla", "large"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"| Task | Data | rankbench, ms | implicit, ms | Ratio |\n{'|---' * 5}|")
    for name in options.data:
        for row in compare_tasks(name, options.threads, options.repeats):
            print(row, flush=True)
    print(f"\n{time_command(options.repeats)}")


if __name__ == "__main__":
    main()
