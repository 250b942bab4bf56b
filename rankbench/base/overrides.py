"""Find out which optional methods a ranker implements."""

import inspect

from rankbench.base.ranker import FactorRanker, Ranker


def uses_user_features(ranker: Ranker) -> bool:
    """Return the result of the ranker's method of this name, if it has one."""
    return bool(find_implementation(ranker, "uses_user_features") and ranker.uses_user_features())


def find_implementation(ranker: Ranker, name: str) -> type | None:
    """Return the subclass that implements an optional method, or None for the default.

    A plugin may use the name for a parameter, an attribute or a method with another signature.
    """
    owner = _find_defining_class(ranker, name)
    method = vars(owner)[name]
    if owner in (Ranker, FactorRanker) or name in vars(ranker) or not inspect.isfunction(method):
        return None
    try:
        inspect.signature(method).bind(*inspect.signature(getattr(FactorRanker, name)).parameters)
    except TypeError:
        return None
    return owner


def is_overridden_below(ranker: Ranker, name: str, base: type) -> bool:
    """Return whether a plugin's subclass of `base`, or its mixin, defines the method `name`."""
    owner, order = _find_defining_class(ranker, name), type(ranker).__mro__
    return not is_built_in(owner) and order.index(owner) < order.index(base)


def is_built_in(cls: type) -> bool:
    """Return whether rankbench defines the class."""
    return cls.__module__.startswith("rankbench.")


def _find_defining_class(ranker: Ranker, name: str) -> type:
    return next(cls for cls in type(ranker).__mro__ if name in vars(cls))
