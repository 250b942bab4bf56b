"""Pass a row's fitted state to the blends that it is a member of, so that they skip its fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from rankbench.base.overrides import is_built_in
from rankbench.base.ranker import Ranker
from rankbench.base.state import export_state, restore_state
from rankbench.errors import StateError
from rankbench.experiment.jobs.job import Job, Snapshot
from rankbench.model.model import Model
from rankbench.model.storage import decode_section, encode_section
from rankbench.rankers.baselines.blend import Blend, Member

_MAX_STATE_BYTES = 1 << 27  # 128 MB; the state is copied between processes and to the job cache


def take_snapshot(model: Model) -> Snapshot | None:
    """Return the state of a model, or None if it is too large or may not restore the same scores.

    A plugin's state methods are unchecked, and a model from a GPU is restored on the CPU.
    """
    ranker = model.ranker
    if not is_built_in(type(ranker)) or ranker.describe_device() != "cpu":
        return None
    try:
        state = export_state(ranker)
    except StateError:
        return None
    arrays = (value.data if issparse(value) else value for value in state.values())
    if sum(getattr(array, "nbytes", 0) for array in arrays) > _MAX_STATE_BYTES:
        return None
    return encode_snapshot(state, model.seconds)


def encode_snapshot(state: dict[str, Any], fit_seconds: float) -> Snapshot:
    files = {name: np.frombuffer(data, np.uint8) for name, data in encode_section(state).items()}
    return Snapshot(files, fit_seconds)


def decode_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    return decode_section({name: data.tobytes() for name, data in snapshot.files.items()})


def restore_members(ranker: Ranker, member_jobs: Sequence[Job]) -> float:
    """Restore the members of a blend that have a snapshot, and return their total fit time."""
    if not isinstance(ranker, Blend):
        return 0.0
    members, seconds = [], 0.0
    for member_ranker, job in zip(ranker.get_members().values(), member_jobs, strict=True):
        member = Member(member_ranker, job.epochs)
        if snapshot := job.snapshot:
            restore_state(member_ranker, decode_snapshot(snapshot))
            member, seconds = replace(member, is_fitted=True), seconds + snapshot.fit_seconds
        members.append(member)
    ranker.set_members(members)
    return seconds
