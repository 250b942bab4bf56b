"""Measure how rankers' time and memory grow from 2 to 20 million rows.

    python benchmarks/scale.py [RANKER...]

Each ranker is fitted for two epochs with its other defaults, and evaluated, in a new process.
"""

import sys
import tempfile
from pathlib import Path

from cases import create_ours, get_epoch_params
from measurement import LARGE, SOURCES, Workspace

SMALL_SOURCE = ("synthetic", {"synthetic": LARGE | {"users": 13_800, "interactions": 2_000_000}})
RANKERS = (
    *("popularity", "item-knn", "rp3beta", "pure-svd", "ials", "logistic-mf", "bpr", "bpr-knn"),
    *("warp", "softmax-mf", "listmle", "lambdarank", "neumf", "lightgcn", "mult-vae", "ease"),
    *("gf-cf", "user-knn", "slim"),
)


def main(rankers: list[str], directories: tuple[Path, Path]) -> None:
    print(f"| Ranker | Seconds | Growth of the time per row | Peak MB |\n{'|---' * 4}|")
    workspaces = (
        Workspace(SMALL_SOURCE, directories[0], threads=2),
        Workspace(SOURCES["large"], directories[1], threads=2),
    )
    for ranker in rankers:
        workload = create_ours(ranker, "fit_and_evaluate", **get_epoch_params(ranker, 2))
        small, large = (workspace.measure_workload(workload) for workspace in workspaces)
        times = f"{small.seconds:.3g} → {large.seconds:.3g}"
        memory = f"{small.peak_bytes / 1e6:.0f} → {large.peak_bytes / 1e6:.0f}"
        growth = large.seconds / small.seconds / 10
        print(f"| `{ranker}` | {times} | {growth:.2f} | {memory} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        main(sys.argv[1:] or list(RANKERS), (Path(first), Path(second)))
