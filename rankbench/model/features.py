"""The features that a model keeps, to score histories and to encode new items and users."""

from dataclasses import dataclass, replace
from typing import Any, Self

from rankbench.base.new_items import supports_new_items
from rankbench.base.overrides import is_built_in, uses_user_features
from rankbench.base.ranker import Ranker
from rankbench.data.features.features import Features
from rankbench.data.features.table import Ids
from rankbench.data.interactions import Interactions
from rankbench.model.serialization import get_members
from rankbench.model.storage import Section
from rankbench.rankers.baselines.random import Random

_ITEM_SECTION, _USER_SECTION = "itemfeatures", "userfeatures"


@dataclass(frozen=True, eq=False)
class ModelFeatures:
    """The features of a model's items and users. Each is None unless the ranker uses it."""

    items: Features | None = None
    users: Features | None = None
    new_item_count: int = 0
    """The number of items that were added after training. They are the last ones."""

    @classmethod
    def from_training(cls, ranker: Ranker, train: Interactions) -> Self:
        """Select from `train`, without parsing a named data set's unused attributes."""
        items, is_used = train.item_features, supports_new_items(ranker)
        if _has_plugin(ranker):  # which may read `histories.item_features`
            is_used |= items is not None and items.is_encoded
        return cls(
            items if is_used and not isinstance(ranker, Random) else None,
            train.user_features if uses_user_features(ranker) else None,
        )

    @classmethod
    def from_sections(cls, sections: dict[str, Section]) -> Self:
        states = (sections.get(name) for name in (_ITEM_SECTION, _USER_SECTION))
        items, users = (state and Features.from_state(state) for state in states)
        return cls(items or None, users or None)

    def encode_sections(self, ranker: Ranker, user_ids: Ids | None) -> dict[str, Section]:
        """Return the sections to save. `user_ids` is None for a model without its users."""
        sections = {}
        if items := self.items:
            # A built-in ranker's state has the item rows that it needs.
            item_ids = items.ids if _has_plugin(ranker) else items.ids[:0]
            sections[_ITEM_SECTION] = items.select_ids(item_ids).get_state()
        if users := self.users:
            kept = (
                users.remove_identifying_data() if user_ids is None else users.select_ids(user_ids)
            )
            sections[_USER_SECTION] = kept.get_state()
        return sections

    def select_items(self, item_ids: Ids) -> Features | None:
        return self.items and self.items.select_ids(item_ids)

    def attach_to_histories(self, histories: Interactions) -> Interactions:
        """Return `histories` with the features of its users and items."""
        changes: dict[str, Any] = {
            "item_features": self.select_items(histories.item_ids),
            "user_features": self.users and self.users.select_ids(histories.user_ids),
        }
        return replace(histories, **changes)


def _has_plugin(ranker: Ranker) -> bool:
    return not all(is_built_in(type(one)) for one in (ranker, *get_members(ranker)))
