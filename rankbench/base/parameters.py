"""Ranker parameters: declared as annotated class fields, and validated on construction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rankbench.base.data_size import DataSize
from rankbench.errors import ParameterError, suggest_name

REQUIRED: Any = ...

SPLIT_PLACEHOLDER = "{split}"
"""In the value of a Path parameter, this is replaced by the split's number."""


@dataclass(frozen=True)
class Range:
    """An inclusive interval to search, on a log scale if `log`. An int parameter gets integers."""

    low: float
    high: float
    log: bool = False


SearchDomain = Range | tuple[Any, ...]
"""The values that tuning may try: a range, or a tuple of choices."""


@dataclass(frozen=True)
class Parameter:
    """The declaration of one parameter. `default` is REQUIRED if it has none."""

    default: Any
    search: SearchDomain | None = None
    doc: str = ""
    derive: Callable[[DataSize], float] | None = None
    annotation: Any = Any
    adapter: TypeAdapter[Any] | None = field(default=None, compare=False, repr=False)

    def validate(self, name: str, value: Any) -> Any:
        """Return `value` converted to the annotated type, or raise `ParameterError`."""
        try:
            validated = self.adapter.validate_python(value) if self.adapter else value
        except ValidationError as error:
            allowed = " or ".join(e["msg"].removeprefix("Input should be ") for e in error.errors())
            raise ParameterError(f"{name} should be {allowed}, not {value!r}.", name) from None
        if isinstance(value, bool) and not isinstance(validated, bool):
            raise ParameterError(f"{name} should be a number, not {value!r}.", name)
        return validated

    def derive_default(self, name: str, size: DataSize) -> Any:
        """Return the value of `derive`, rounded so that similar data gets the same value."""
        assert self.derive is not None
        is_integer = isinstance(self.validate(name, self.default), int)  # or a bool
        try:
            value = self.derive(size)
            return self.validate(name, round(value) if is_integer else float(f"{value:.2g}"))
        except Exception as error:  # from a plugin's function
            message = f"The default of {name} cannot be derived from {size}: {error!r}"
            raise ParameterError(message, name) from error


def param(
    default: Any = REQUIRED,
    *,
    low: float | None = None,
    high: float | None = None,
    log: bool = False,
    choices: Sequence[Any] = (),
    derive: Callable[[DataSize], float] | None = None,
    doc: str = "",
) -> Any:
    """Declare a parameter's default, its description and the values that tuning searches.

    The field's annotation limits the values that a user may set; the search range does not.

    Parameters
    ----------
    default : optional
        Without a default, the parameter is required.
    low, high : float, optional
        The inclusive bounds of the search range.
    log : bool
        Whether to search the range on a log scale.
    choices : sequence
        The values to search, instead of a range.
    derive : callable, optional
        Computes the default from the `DataSize` of the training set. `default` then applies only
        without data, and the search range moves with the derived value.
    doc : str
        The description that `rankbench describe` shows.

    Examples
    --------
    >>> class MyRanker(Ranker):
    ...     factors: int = param(64, low=16, high=256, log=True, doc="Embedding dimension.")
    """
    if derive and not (isinstance(default, int | float) and (default > 0 or not log)):
        raise TypeError("param() with derive takes a numeric default, which is > 0 if log is set")
    if low is None and high is None:
        return Parameter(default, tuple(choices) or None, doc, derive)
    if low is None or high is None or low >= high or choices or (log and low <= 0):
        raise TypeError("param() takes either choices or low < high, with low > 0 if log is set")
    return Parameter(default, Range(low, high, log), doc, derive)


def collect_parameters(cls: type) -> dict[str, Parameter]:
    """Return the public annotated fields. A plain value is a fixed default with the same search."""
    parameters = {}
    for name, (annotation, adapter) in _build_adapters(cls).items():
        parameter = Parameter(REQUIRED)
        for value in (vars(base)[name] for base in reversed(cls.__mro__) if name in vars(base)):
            if isinstance(value, Parameter):
                parameter = replace(value, doc=value.doc or parameter.doc)
            else:
                parameter = replace(parameter, default=value, derive=None)
        parameters[name] = replace(parameter, annotation=annotation, adapter=adapter)
    return parameters


@lru_cache(256)  # every job builds its ranker, and building an adapter is far slower than using it
def _build_adapters(cls: type) -> dict[str, tuple[Any, TypeAdapter[Any]]]:
    return {
        name: (annotation, TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False)))
        for name, annotation in get_type_hints(cls, include_extras=True).items()
        if not name.startswith("_") and ClassVar not in (annotation, get_origin(annotation))
    }


def resolve_parameters(
    parameters: Mapping[str, Parameter], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return each parameter's validated value: the one in `given`, or else its default."""
    for name in given:
        if name not in parameters:
            raise ParameterError(
                f"Unknown parameter {name!r}. {suggest_name(name, parameters)}", name
            )
    values = {name: given.get(name, parameter.default) for name, parameter in parameters.items()}
    for name, value in values.items():
        if value is REQUIRED:
            raise ParameterError(f"{name} is required: it has no default.", name)
    return {name: parameters[name].validate(name, value) for name, value in values.items()}
