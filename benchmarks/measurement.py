"""The benchmark data sets, and the measurement of one workload in a new process."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from peers import get_peer_python
from scipy.sparse import save_npz

import rankbench
from rankbench.evaluation.evaluate import evaluate

RUNNER_DIRECTORY = Path(__file__).parent / "runners"
sys.path.append(str(RUNNER_DIRECTORY))
from run_rankbench import PretrainedFactors  # noqa: E402

LARGE = {"users": 138_000, "items": 27_000, "interactions": 20_000_000}
SOURCES = {
    "ml-100k": ("ml-100k", {}),
    "ml-1m": ("ml-1m", {}),
    "gowalla": ("gowalla", {}),
    "large": ("synthetic", {"synthetic": LARGE}),
}
# The validation set of these is each user's last item but one, as in next-item-*.yaml.
NEXT_ITEM_SOURCES = {
    "ml-100k-next": ("ml-100k", {"min_item_users": 5, "order": "file"}),
    "ml-1m-next": ("ml-1m", {"min_item_users": 5, "order": "file"}),
    "beauty-next": ("amazon-beauty", {}),
}
LAST_ITEM_SPLIT = {"method": "leave-last-out", "validation": 1}
# The files and the split of new-items.yaml. The validation set is a fifth of the items.
CITEULIKE = Path(os.environ.get("RANKBENCH_DATA", "."), "citeulike-t")
CITEULIKE_TEXT = {"path": str(CITEULIKE / "items.csv.gz"), "text": ["text"]}
NEW_ITEM_SOURCES = {
    "citeulike-t": (str(CITEULIKE / "interactions.csv"), {"item_features": CITEULIKE_TEXT})
}
NEW_ITEM_SPLIT = {"method": "held-out-items", "test": 0.2, "validation": 0.2}
SPLITS = dict.fromkeys(NEXT_ITEM_SOURCES, LAST_ITEM_SPLIT)
SPLITS |= dict.fromkeys(NEW_ITEM_SOURCES, NEW_ITEM_SPLIT)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "IRSPACK_NUM_THREADS_DEFAULT", "LK_NUM_THREADS")


@dataclass(frozen=True)
class Workload:
    """A function `task` of runners/run_`library`.py, with its arguments."""

    library: str
    task: str
    params: dict = field(default_factory=dict)
    threads: int | None = None

    def replace_params(self, **params) -> Workload:
        return replace(self, params=self.params | params)


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    ndcg: float | None = None


class Workspace:
    """One data set's files. Quality is NDCG@10 on the validation data; test data is not used."""

    def __init__(
        self, source: tuple[str, dict], directory: Path, threads: int, split: dict | None = None
    ) -> None:
        self.directory, self.threads = directory, threads
        name, options = source
        split = split or {"validation": 0.1}
        self.holdout = rankbench.splits(rankbench.load(name, **options), **split)[0].tuning
        if split == NEW_ITEM_SPLIT:
            save_npz(directory / "item_features.npz", self.holdout.train.item_features.matrix)
        if split == LAST_ITEM_SPLIT:
            events = self.holdout.train.events
            np.savez(directory / "sequences.npz", events.items, events.indptr)
        save_npz(directory / "train.npz", self.holdout.train.matrix, compressed=False)
        save_npz(directory / "held_out.npz", self.holdout.relevant.matrix, compressed=False)

    @cached_property
    def factors_path(self) -> Path:
        """Trained factors for the evaluators, whose speed can depend on the scores."""
        model = rankbench.fit("bpr", self.holdout.train, factors=64, epochs=10).ranker
        np.savez(self.directory / "factors.npz", model.user_factors, model.item_factors)
        return self.directory / "factors.npz"

    def measure_workload(self, workload: Workload, evaluate_factors: bool = False) -> Measurement:
        threads = workload.threads or self.threads
        if workload.task == "evaluate":
            assert self.factors_path.exists()
        with tempfile.TemporaryDirectory() as out:
            request = {"data": str(self.directory), "out": out, "threads": threads}
            request |= {"task": workload.task, "params": workload.params}
            script = RUNNER_DIRECTORY / f"run_{workload.library}.py"
            process = subprocess.run(
                [get_peer_python(workload.library), script, json.dumps(request)],
                env=os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads)),
                capture_output=True,
                text=True,
            )
            if process.returncode:
                raise RuntimeError(f"{workload} failed:\n{process.stderr[-3000:]}")
            measurement = Measurement(**json.loads(Path(out, "result.json").read_text()))
            if evaluate_factors and (factors := Path(out, "factors.npz")).exists():
                model = PretrainedFactors(*np.load(factors).values())
                evaluation = evaluate(model, self.holdout, ["ndcg@10"], self.threads)
                return replace(measurement, ndcg=evaluation.compute_mean("ndcg@10"))
            return measurement
