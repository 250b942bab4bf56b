"""Resolve the defaults that depend on the training data."""

from typing import Any

from rankbench.base.data_size import DataSize
from rankbench.base.ranker import Ranker
from rankbench.data.interactions import Interactions
from rankbench.errors import InputError


def adapt_defaults[T: Ranker](ranker: T, train: Interactions) -> T:
    """Return a new unfitted ranker whose omitted parameters have their defaults for `train`.

    A spec and `rankbench.fit` do this themselves. Call it before calling `Ranker.fit` directly.

    Parameters
    ----------
    ranker : Ranker
        It supplies the class and the given parameters, and is not modified.
    train : Interactions
    """
    if not isinstance(ranker, Ranker):
        raise InputError(f"adapt_defaults needs an instance of a Ranker, not {ranker!r}.")
    derived = derive_defaults(ranker, DataSize.from_interactions(train))
    return type(ranker)(**ranker.params | derived)


def derive_defaults(ranker: Ranker, size: DataSize) -> dict[str, Any]:
    """Return the default for `size` of each of `list_derived_names`."""
    parameters = ranker.get_declared_parameters()
    return {
        name: parameters[name].derive_default(name, size) for name in list_derived_names(ranker)
    }


def list_derived_names(ranker: Ranker) -> list[str]:
    """Return the omitted parameters that declare `derive`."""
    given, parameters = get_given_params(ranker), ranker.get_declared_parameters()
    return [name for name, one in parameters.items() if one.derive and name not in given]


def get_given_params(ranker: Ranker) -> dict[str, Any]:
    """Return the parameters that the constructor received, and those that were assigned later."""
    declared, names = ranker.get_declared_parameters(), getattr(ranker, "_given_names", ())
    return {
        name: value
        for name, value in ranker.params.items()
        if name in names or value != declared[name].default
    }
