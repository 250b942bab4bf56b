"""Time BPR from files to a test score, as a whole process, against RecBole under its protocol.

    python benchmarks/whole_process.py

Both read the same three files of MovieLens-1M: ratings from 3, split 80/10/10. RecBole stops early
on the validation rows. rankbench gets the fewest epochs that match it on those rows. `bpr` is the
same model as RecBole's, with uniform negatives; `bpr-dns` is another algorithm, for comparison.
"""

import json
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from cases import get_fixed_params
from compare import find_min_epochs
from harness import measure_run
from measurement import RUNNER_DIRECTORY
from peers import get_peer_python
from runners.recbole_files import write_split

import rankbench

METRIC, TARGET = "ndcg@10", 30
PARAMS = {name: get_fixed_params(name, learning_rate=0.15) for name in ("bpr", "bpr-dns")}


def measure_recbole(directory: Path) -> tuple[float, float, float]:
    """Return RecBole's time in seconds, its validation score and its test score."""
    start_time = time.perf_counter()
    command = [get_peer_python("recbole"), RUNNER_DIRECTORY / "recbole_end_to_end.py"]
    process = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True)
    return time.perf_counter() - start_time, *json.loads(process.stdout.splitlines()[-1])


def compute_validation_score(ranker: str, holdout, epochs: int) -> float:
    model = rankbench.fit(ranker, holdout.train, **PARAMS[ranker] | {"epochs": epochs})
    return rankbench.evaluate(model, holdout, METRIC)[METRIC]


def main(directory: Path) -> None:
    data = rankbench.load("ml-1m", min_rating=3)
    (split,) = rankbench.splits(data, test=0.1, validation=0.1, round="down")
    parts = split.tuning.train, split.tuning.relevant, split.final.relevant
    files = write_split(directory, [part.matrix for part in parts])

    recbole_seconds, target_ndcg, recbole_score = measure_recbole(directory)
    print(f"RecBole: {recbole_seconds:.1f} s, test NDCG@10 {recbole_score:.4f}")
    for ranker, params in PARAMS.items():
        if not (
            epochs := find_min_epochs(
                partial(compute_validation_score, ranker, split.tuning), target_ndcg
            )
        ):
            raise SystemExit(f"{ranker} does not reach {target_ndcg:.4f}.")
        spec = {
            "data": dict(zip(("train", "validation", "test"), files, strict=True)),
            "refit": False,
            "metrics": [METRIC],
            "rankers": [{"ranker": ranker, "params": params | {"epochs": epochs}}],
        }
        (path := directory / "spec.yaml").write_text(json.dumps(spec))
        seconds = statistics.median(
            measure_run(path, directory / f"{ranker}-{run}") for run in range(5)
        )
        score = rankbench.read_run(directory / f"{ranker}-0")[ranker].metrics[METRIC].mean
        print(
            f"{ranker}: {seconds:.1f} s (median of 5), test NDCG@10 {score:.4f}, {epochs} epochs, "
            f"ratio {recbole_seconds / seconds:.1f}, target {TARGET}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
