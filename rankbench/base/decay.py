"""Rankers' use of event weights, and the decay of weights with age for those with a `half_life`."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, PositiveFloat

from rankbench.base.overrides import is_built_in
from rankbench.base.ranker import Ranker
from rankbench.data.events import Events
from rankbench.data.interactions import Interactions
from rankbench.errors import RankerError
from rankbench.spec.split import parse_duration

_SECONDS_PER_DAY = 86_400


def _convert_to_days(value: Any) -> Any:
    return parse_duration(value) / _SECONDS_PER_DAY if isinstance(value, str) else value


Days = Annotated[PositiveFloat | None, BeforeValidator(_convert_to_days)]
"""The type of a parameter that is a number of days, a duration such as 12h, or None."""


class PairDecay(NamedTuple):
    """Arrays of shape (pair_count,), in the order of `Interactions.matrix.indices`.

    `recency * frequency` is the sum of the pair's event weights, each decayed by its own age.
    """

    ages: NDArray[np.float64]
    """The age of the pair's last event, in days."""
    recency: NDArray[np.float64]
    """2 ** (-ages / half_life)."""
    frequency: NDArray[np.float64]
    """The sum of the pair's event weights, decayed to the time of its last event."""


def may_use_weights(ranker: Ranker) -> bool:
    """Return the ranker's `uses_weights`. The default is true for a plugin, else false."""
    return bool(getattr(ranker, "uses_weights", not is_built_in(type(ranker))))


def get_end_time(train: Interactions, **durations: float | None) -> float | None:
    """Return the time of the last training event, or None if all `durations` are None.

    Raises
    ------
    RankerError
        If one of the parameters in `durations` is set, but the data has no times.
    """
    if not (names := [name for name, days in durations.items() if days is not None]):
        return None
    if train.events.times is None:
        raise RankerError(
            f"The data has no times, which {' and '.join(names)} would need. "
            f"Name a time column in data.columns, or set {' and '.join(names)} to null."
        )
    return float(train.events.times.max())


def compute_pair_decay(
    interactions: Interactions,
    half_life: float | None,
    end_time: float | None = None,
    weight_exponent: float = 1.0,
) -> PairDecay:
    """Compute the recency and the decayed weight of each pair.

    Parameters
    ----------
    interactions : Interactions
        Training data or histories. Without times, every event has age 0.
    half_life : float or None
        The age in days at which an event counts half. None means no decay.
    end_time : float, optional
        The time from which ages are measured, in seconds; by default that of the last event. For
        a user with later events, ages are measured from that user's last event.
    weight_exponent : float
        The power to which each event's weight is raised. 0 counts every event as 1.
    """
    events, pair_count = interactions.events, len(interactions)
    pair_keys = Events.from_pairs(interactions).pair_keys
    pairs = np.searchsorted(
        pair_keys, events.users * np.int64(len(interactions.item_ids)) + events.items
    )
    event_ages = np.zeros(len(events))
    if events.times is not None and len(events):
        end_time = events.times.max() if end_time is None else end_time
        end_times = np.maximum(events.times[events.indptr[events.users + 1] - 1], end_time)
        event_ages = (end_times - events.times) / _SECONDS_PER_DAY
    ages = np.full(pair_count, np.inf)
    np.minimum.at(ages, pairs, event_ages)
    half_life = half_life or np.inf
    # Relative to the pair's last event, so that `frequency` does not underflow for an old pair.
    weights = events.weights**weight_exponent * np.exp2((ages[pairs] - event_ages) / half_life)
    frequency = np.bincount(pairs, weights, pair_count).astype(np.float64)
    return PairDecay(ages, np.exp2(-ages / half_life), frequency)
