"""Export and restore the fitted state of a ranker, with or without its per-user entries."""

from collections.abc import Mapping
from typing import Any

from rankbench.base.histories import explain_unsupported_histories
from rankbench.base.overrides import find_implementation, is_overridden_below
from rankbench.base.ranker import FactorRanker, Ranker, validate_state
from rankbench.errors import StateError


def export_state(ranker: Ranker, *, include_users: bool = True) -> dict[str, Any]:
    """Return the validated result of the ranker's `get_state`.

    Parameters
    ----------
    ranker : Ranker
        A fitted ranker.
    include_users : bool
        If false, the entries in `get_user_state_keys` are omitted. The restored ranker then has
        `score_histories` but no `score`.

    Raises
    ------
    StateError
        With the reason, if the state has an unsupported value or its users cannot be omitted.
    """
    owner = type(ranker) if find_implementation(ranker, "get_state") else Ranker
    state = validate_state(ranker, owner.get_state(ranker))
    if include_users:
        return state
    if reason := explain_unsupported_histories(ranker):
        raise StateError(f"A model without its users can only score histories. {reason}")
    user_keys = _get_user_keys(ranker, state)
    return {key: value for key, value in state.items() if key not in user_keys}


def restore_state(ranker: Ranker, state: Mapping[str, Any]) -> None:
    """Pass the result of `export_state` to the ranker's `set_state`."""
    owner = type(ranker) if find_implementation(ranker, "set_state") else Ranker
    owner.set_state(ranker, state)


def _get_user_keys(ranker: Ranker, state: Mapping[str, Any]) -> set[str]:
    # A subclass's own fit may store user data that an inherited declaration does not list.
    provider = find_implementation(ranker, "get_user_state_keys")
    if provider and not is_overridden_below(ranker, "fit", provider):
        return set(ranker.get_user_state_keys())
    if isinstance(ranker, FactorRanker) and state.keys() <= {"user_factors", "item_factors"}:
        return {"user_factors"}
    return set(Ranker.get_user_state_keys(ranker))
