"""The job cache: each result is a file, named by a hash of everything that determines it."""

import hashlib
import io
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from rankbench.evaluation.evaluate import Evaluation, recompute_metrics
from rankbench.evaluation.metrics import parse_metric
from rankbench.experiment.jobs.execute import execute_job
from rankbench.experiment.jobs.job import HoldoutProvider, Job, JobResult, Snapshot
from rankbench.experiment.jobs.sources import find_sources
from rankbench.runtime.files import write_file


@dataclass(frozen=True)
class FileCache:
    """Maps JSON keys to JSON values that may contain NumPy arrays. It never loads a pickle."""

    directory: Path | None = None
    """If None, nothing is stored."""
    is_readable: bool = True
    is_writable: bool = True

    def read_value(self, key: Any) -> Any:
        """Return the value of `key`, or None if there is none or its file is damaged."""
        if not self.is_readable or not (path := self._get_path(key)):
            return None
        try:
            with np.load(path, allow_pickle=False) as arrays:
                return _decode_value(arrays)
        except KeyError, OSError, ValueError, EOFError, BadZipFile:
            return None

    def write_value(self, key: Any, value: Any) -> None:
        if self.is_writable and (path := self._get_path(key)):
            write_file(path, _encode_value(value))

    def delete_value(self, key: Any) -> None:
        if self.is_writable and (path := self._get_path(key)):
            path.unlink(missing_ok=True)

    def _get_path(self, key: Any) -> Path | None:
        if self.directory is None:
            return None
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        return self.directory / f"{digest[:32]}.npz"


class JobCache:
    """Stores job results in a `FileCache`, and decides which of them are still valid."""

    def __init__(
        self, files: FileCache, holdouts: HoldoutProvider, describe_device: Callable[[Job], str]
    ) -> None:
        self.files = files
        self.is_complete = True
        """Whether every result that was passed to `write_result` is stored."""
        self._get_data_key = cache(lambda kind, split: holdouts[kind, split].compute_cache_key())
        self._get_training_key = cache(
            lambda kind, split: holdouts[kind, split].compute_training_key()
        )
        self._get_evaluation_key = cache(compute_evaluation_key)
        self._holdouts = holdouts
        self._describe_device = describe_device
        self._devices: dict[tuple[str, str], str] = {}

    def read_result(self, job: Job) -> JobResult | None:
        fields = self.files.read_value(self._build_key(job))
        if not fields or not fields["input_hashes"].items() <= job.hash_parameter_files().items():
            return None
        stored_keys = fields.pop("metric_keys")
        if not fields["evaluation"]:
            return JobResult(**fields)
        evaluation = self._adapt_evaluation(job, Evaluation(**fields["evaluation"]), stored_keys)
        return JobResult(**fields | {"evaluation": evaluation}) if evaluation else None

    def write_result(self, job: Job, result: JobResult) -> None:
        # The next run retries a failed final fit, but a failed trial is part of its search.
        is_final = result.is_repeatable and (result.status != "failed" or job.step.kind == "trial")
        # The workers of one cluster may have different GPUs.
        is_expected_device = result.device in (None, self.get_device(job))
        if is_final and is_expected_device and all(x.code.sources for x in (job, *job.members)):
            fields = asdict(result) | {"metric_keys": self._build_metric_keys(job)}
            self.files.write_value(self._build_key(job), fields)
        else:
            self.is_complete = False

    def write_snapshot(self, job: Job, result: JobResult) -> None:
        if result.snapshot and result.is_repeatable:
            self.files.write_value(self._build_snapshot_key(job, job), asdict(result.snapshot))

    def attach_snapshots(self, job: Job) -> Job:
        """Return `job` with the stored fits of its members on its own training data."""
        members = []
        for member in job.members:
            fields = self.files.read_value(self._build_snapshot_key(member, job))
            members.append(replace(member, snapshot=fields and Snapshot(**fields)))
        return replace(job, members=tuple(members))

    def delete_result(self, job: Job) -> None:
        self.is_complete = False
        self.files.delete_value(self._build_key(job))

    def get_device(self, job: Job) -> str:
        """Return the job's device. A worker is asked if that may import a library such as Torch."""
        key = job.step.label, repr([job.required_modules, job.params.get("device")])
        if key not in self._devices:
            describe = self._describe_device if job.required_modules else Job.describe_device
            self._devices[key] = describe(job)
        return self._devices[key]

    def _adapt_evaluation(
        self, job: Job, stored: Evaluation, stored_keys: list[Any]
    ) -> Evaluation | None:
        """Return a final fit's values of the job's metrics, or None if they need a new fit."""
        if (keys := self._build_metric_keys(job)) == stored_keys:
            return stored
        for name, key in stored_keys:
            if [
                name,
                key,
            ] not in keys:  # `recompute_metrics` would copy an outdated list metric
                stored.per_user.pop(name, None)
                stored.overall.pop(name, None)
        try:
            return recompute_metrics(stored, self._holdouts["fit", job.step.split], job.metrics)
        except Exception:  # from a plugin's metric; executing the job reports it
            return None

    def _build_metric_keys(self, job: Job) -> list[Any]:
        return [[name, self._get_evaluation_key((name,))] for name in job.metrics]

    def _build_snapshot_key(self, member: Job, job: Job) -> Any:
        """Return all that determines the fit of `member` with the data and threads of `job`."""
        data_key = self._get_training_key(job.step.kind, job.step.split)
        inputs = member.hash_parameter_files()
        return self._build_key(member) | {"data": data_key, "snapshot": [job.threads, inputs]}

    def _build_key(self, job: Job) -> Any:
        """Return all that determines the job's result, except the files that parameters name.

        A final fit stores its ranks, so its key omits the metrics.
        """
        return {
            "kind": job.step.kind,
            "data": self._get_data_key(job.step.kind, job.step.split),
            "ranker": job.code.cache_key,
            # A ranker's own `device` parameter replaces the spec's.
            "device": [self.get_device(job), job.params.get("device", job.device)],
            "params": job.params,
            "seed": job.seed,
            "epochs": job.epochs,
            "stopping": asdict(job.stopping),
            "members": [self._build_key(member) for member in job.members],
            "evaluation": self._get_evaluation_key(()),
            "metrics": self._build_metric_keys(job) if job.step.kind == "trial" else None,
        }


def compute_evaluation_key(metrics: tuple[str, ...]) -> Any:
    """Return the cache key of the code that executes a job and computes these metrics."""
    return find_sources(execute_job, *(type(parse_metric(name)) for name in metrics)).cache_key


def _encode_value(value: Any) -> bytes:
    arrays: list[Any] = []

    def encode_array(array: np.ndarray | np.generic) -> Any:
        arrays.append(array)
        return {"@array": f"arr_{len(arrays) - 1}"}

    text = json.dumps(value, default=encode_array)
    file = io.BytesIO()
    np.savez(file, *arrays, json=np.bytes_(text.encode()), allow_pickle=False)
    return file.getvalue()


def _decode_value(arrays: Any) -> Any:
    def decode_object(mapping: dict[str, Any]) -> Any:
        if "@array" in mapping:
            return arrays[mapping["@array"]][()]
        # JSON converted the integer keys, which are epochs and cut-offs, to strings.
        return {int(key) if key.isdecimal() else key: value for key, value in mapping.items()}

    return json.loads(arrays["json"].item(), object_hook=decode_object)
