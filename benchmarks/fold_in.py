"""Measure the quality of fold-in, and its speed beside implicit's `recalculate_user`.

    python benchmarks/fold_in.py quality
    python benchmarks/fold_in.py speed --data ml-1m gowalla large --threads 2

`quality` folds in each ML-1M user's own training items, and compares the test NDCG@10 with that of
their trained factors, at the default parameters. `speed` folds in a sample of the training users,
with 64 factors. implicit has fold-in only for ALS, so that is the peer of every ranker.
"""

import argparse
import os
from functools import partial

import numpy as np
from cases import get_fixed_params
from implicit.cpu.als import AlternatingLeastSquares
from measurement import SOURCES
from scipy.sparse import csr_matrix
from timing import measure_seconds

import rankbench
from rankbench.base.histories import bind_histories, select_histories
from rankbench.evaluation.evaluate import evaluate
from rankbench.runtime.threads import limit_blas_threads

RANKERS = ["ials", "bpr", "bpr-dns", "softmax-mf"]
USER_COUNT, REPEAT_COUNT = 6000, 5


def report_quality(rankers: list[str], threads: int) -> None:
    data = rankbench.load("ml-1m", min_rating=4, min_user_items=10, min_item_users=10)
    holdout = rankbench.split(data, method="random", test=0.2)
    print(f"{'ranker':14}{'trained':>9}{'fold-in':>9}{'ratio':>8}")
    for name in rankers:
        ranker = rankbench.fit(name, holdout.train, threads=threads).ranker
        trained, folded_in = (
            evaluate(scorer, holdout, ["ndcg@10"], threads).compute_mean("ndcg@10")
            for scorer in (ranker, bind_histories(ranker, holdout.train, threads=threads))
        )
        print(f"{name:14}{trained:9.4f}{folded_in:9.4f}{folded_in / trained:8.1%}", flush=True)


def measure_microseconds(function, *arguments) -> float:
    """Return the shortest of several calls. The first one also compiles the kernels."""
    return 1e6 * min(measure_seconds(partial(function, *arguments)) for _ in range(REPEAT_COUNT))


def report_speed(data: str, rankers: list[str], threads: int) -> None:
    name, options = SOURCES[data]
    train = rankbench.load(name, **options)
    users = np.random.default_rng(0).permutation(len(train.user_ids))[:USER_COUNT]
    histories = select_histories(train, users)
    with limit_blas_threads():  # as implicit recommends
        peer = AlternatingLeastSquares(64, 80.0, alpha=12.0, iterations=1, num_threads=threads)
        peer.fit(csr_matrix(train.matrix, copy=True), show_progress=False)
        matrix = csr_matrix(histories.matrix, copy=True)
        peer_time = measure_microseconds(peer.recalculate_user, users, matrix) / len(users)
    print(f"{data}: {len(users):,} users, {threads} threads; microseconds per user, and speedup")
    print(f"  {'implicit-als':14}{peer_time:8.1f}")
    for name in rankers:
        params = get_fixed_params(name, epochs=2)
        ranker = rankbench.fit(name, train, threads=threads, **params).ranker
        own_time = measure_microseconds(bind_histories, ranker, histories, None, threads)
        own_time /= len(users)
        print(f"  {name:14}{own_time:8.1f}{peer_time / own_time:7.1f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("--data", nargs="+", choices=SOURCES, default=["ml-1m", "gowalla"])
    parser.add_argument("--rankers", nargs="+", default=RANKERS)
    parser.add_argument("--threads", type=int, default=os.process_cpu_count())
    arguments = parser.parse_args()
    if arguments.measure == "quality":
        report_quality(arguments.rankers, arguments.threads)
    else:
        for data in arguments.data:
            report_speed(data, arguments.rankers, arguments.threads)
