"""The size of a training set, from which defaults and search ranges are derived."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from rankbench.data.interactions import Interactions

_MIN_SCALED_ITEMS = 2500  # a smaller catalogue needs no stronger penalty
_MAX_TABLE_VALUES = 1 << 28  # 1 GB of float32


@dataclass(frozen=True)
class DataSize:
    """The counts of a training set, each at least 1. Empty rows and columns are not counted."""

    user_count: int
    item_count: int
    pair_count: int

    @classmethod
    def from_interactions(cls, train: Interactions) -> Self:
        user_count = int(np.count_nonzero(train.items_per_user))
        item_count = int(np.count_nonzero(train.users_per_item))
        return cls(max(user_count, 1), max(item_count, 1), max(len(train), 1))

    @property
    def items_per_user(self) -> float:
        return self.pair_count / self.user_count

    @property
    def users_per_item(self) -> float:
        return self.pair_count / self.item_count

    @property
    def density(self) -> float:
        """The fraction of all user-item pairs that are training pairs."""
        return self.pair_count / (self.user_count * self.item_count)

    @property
    def scale(self) -> float:
        """The number of items times the items per user. The best L2 penalties fall as it grows.

        It is 190,000 for MovieLens-1M and 1 million for Gowalla.
        """
        return max(self.item_count, _MIN_SCALED_ITEMS) * self.items_per_user


def interpolate_geometrically(statistic: float, anchors: dict[float, float]) -> float:
    """Interpolate between `anchors`, which map a statistic to a value, on log scales.

    Beyond the outer anchors the value is constant, since a rule was not fitted there.
    """
    statistics, values = np.log(sorted(anchors.items())).T
    return math.exp(np.interp(math.log(statistic), statistics, values))


def interpolate_by(statistic: str, anchors: dict[float, float]) -> Callable[[DataSize], float]:
    """Return a function for `derive` that interpolates on an attribute of `DataSize`."""
    return lambda size: interpolate_geometrically(getattr(size, statistic), anchors)


def choose_factor_count(size: DataSize, maximum: int = 128) -> int:
    """Return the largest power of 2 from 64 to `maximum` that the items need and memory allows."""
    limit = min(size.item_count / 8, _MAX_TABLE_VALUES / (size.user_count + size.item_count))
    return int(2 ** math.floor(math.log2(min(max(limit, 64), maximum))))
