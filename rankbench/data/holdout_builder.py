"""Build a holdout from events that are labelled with their parts."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from rankbench.data.events import (
    HISTORY_PARTS,
    PART_NAMES,
    TEST,
    TRAIN,
    VALIDATION,
    VALIDATION_HISTORY,
    Events,
    Mask,
)
from rankbench.data.holdout import Holdout, Partition
from rankbench.data.interactions import Interactions, attach_features, share_features
from rankbench.errors import InputError
from rankbench.spec.split import SplitSpec


@dataclass(frozen=True)
class HoldoutBuilder:
    """Decides which parts are trained on, given as input, excluded and evaluated."""

    spec: SplitSpec
    refit: bool
    allow_repeats: bool
    validation_in_history: bool

    def build_holdout(self, partition: Partition, part: int) -> Holdout:
        """Return the holdout that evaluates `part`. Raises if it has no user to evaluate."""
        events, parts, spec = partition.dataset.events, partition.parts, self.spec
        is_earlier = parts == TRAIN
        if part == TEST:
            is_earlier |= (parts == VALIDATION) | (parts == VALIDATION_HISTORY)
        is_trained = is_earlier if self.refit else parts == TRAIN
        is_input = parts == HISTORY_PARTS[part]
        is_seen = (is_earlier | is_input) & events.target_mask
        is_relevant = (parts == part) & events.target_mask
        if not self.allow_repeats:
            is_relevant &= ~events.expand_to_pairs(is_seen)

        def select_known(mask: Mask, user_count: int | None = None) -> Events:
            """Return the events in `mask` without new items. Copies hide the ids in `base`."""
            user_ids = events.user_ids[:user_count].copy()
            item_ids = events.item_ids[: partition.item_count].copy()
            selected = events.select_rows(mask & (events.items < partition.item_count))
            return replace(selected, user_ids=user_ids, item_ids=item_ids)

        train = Interactions.from_events(select_known(is_trained, partition.user_count))
        train = attach_features(train, partition.dataset)
        is_newcomer = np.arange(len(events.user_ids)) >= partition.user_count
        seen = train.matrix
        if is_newcomer.any() or not np.array_equal(is_seen, is_trained):
            seen = select_known(is_seen).merge_pairs().matrix
        excluded = csr_array(seen.shape, dtype=np.float32) if self.allow_repeats else seen
        relevant = share_features(train, Interactions.from_events(events.select_rows(is_relevant)))
        holdout = Holdout(train, relevant, excluded, seen=seen)
        if (is_new_item := events.items >= partition.item_count).any():
            pairs = events.select_rows(
                is_seen & is_new_item & (not self.allow_repeats)
            ).merge_pairs()
            holdout = replace(holdout, excluded_new_items=pairs.matrix[:, partition.item_count :])
        if spec.method == "held-out-items":
            holdout = replace(holdout, candidate_items=relevant.users_per_item > 0)

        has_full_history = spec.targets == "next" or (self.validation_in_history and part == TEST)
        has_newcomers = spec.new_user_history is not None
        if has_full_history or has_newcomers or is_input.any():
            users = events.find_users(is_input) | is_newcomer | has_full_history
            is_input |= (is_earlier if has_full_history else is_trained) & users[events.users]
            holdout = replace(
                holdout,
                history=share_features(train, Interactions.from_events(select_known(is_input))),
                history_users=users,
                newcomers=is_newcomer if has_newcomers else None,
            )
        _require_users(holdout, part, spec)
        return holdout


def _require_users(holdout: Holdout, part: int, spec: SplitSpec) -> None:
    if len(holdout.users):
        return
    part_name, min_item_count = PART_NAMES[part], 2 if part == TEST else 3
    newcomers = "set split.new_user_history, " * (spec.new_user_history is None)
    advice = {
        "time": f"Change split.{part_name}, {newcomers}or choose another split.method",
        "given": "Check that the files have the same user ids and different pairs",
        "held-out-items": f"Change split.{part_name}, or choose another split.method",
    }.get(spec.method, f"That requires a user with at least {min_item_count} items")
    raise InputError(
        f"No user has both a training item and a {part_name} item, so there is nothing to "
        f"evaluate. {advice}."
    )
