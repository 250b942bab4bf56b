"""The dimensions of a hyperparameter search: one validated range or set of choices each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic_core import to_jsonable_python

from rankbench.base.parameters import Parameter, Range, SearchDomain
from rankbench.errors import ParameterError

_EDGE_FRACTION = 0.03
"""The fraction of a range, at either end, that counts as its edge."""
_WIDENING_FRACTION = 0.1
"""The same for widening. It is larger, since a small search seldom draws a value at the edge."""
_MAX_WIDENING_STEPS = 2
"""For each end. It bounds the time of a trial, which grows with parameters such as `factors`."""


@dataclass(frozen=True)
class SearchDimension:
    """Positions from `low` to `high`. A position is a value or, with `choices`, an index."""

    low: float
    high: float
    log: bool = False
    is_integer: bool = True
    choices: tuple[Any, ...] = ()
    is_declared: bool = False
    """Whether this is the ranker's own range, which may move, as opposed to the spec's."""

    @property
    def is_ordered(self) -> bool:
        return all(map(_is_number, self.choices))

    @property
    def grid(self) -> Sequence[Any] | None:
        """All values, or None if the dimension is continuous."""
        if self.choices:
            return self.choices
        return range(int(self.low), int(self.high) + 1) if self.is_integer else None

    @property
    def bounds(self) -> tuple[float, float]:
        """The interval to sample. Each integer gets a width of 1, including the two ends."""
        margin = 0.5 if self.is_integer else 0
        return self.low - margin, self.high + margin

    def get_value(self, position: float) -> Any:
        if self.is_integer:
            index = int(self._round_position(position))
            return self.choices[index] if self.choices else index
        # Three significant digits are readable in a table, and equal on every platform.
        scale = min(position, self.high - self.low) if self.log else self.high - self.low
        return self._round_position(round(position, 2 - math.floor(math.log10(scale))))

    def get_quantile(self, fraction: float) -> float:
        """Return the position below which `fraction` of the range lies, on the range's scale."""
        low, high = self.bounds
        position = low * (high / low) ** fraction if self.log else low + fraction * (high - low)
        return self._round_position(position)

    def find_position(self, value: Any) -> float | None:
        """Return the position nearest to `value`, which may be a default outside the range."""
        if value in self.choices:
            return self.choices.index(value)
        if not (self.is_ordered and _is_number(value)):
            return None
        if self.choices:
            return self.choices.index(min(self.choices, key=lambda choice: abs(choice - value)))
        return float(min(max(value, self.low), self.high))

    def describe_edge(self, name: str, value: Any, parameter: Parameter) -> str | None:
        """Return a warning if the best `value` is at an edge that `parameter` allows to extend."""
        position = self.find_position(value)
        has_interior = not self.is_integer or self.high - self.low >= 2
        if position is None or not self.is_ordered or not has_interior:
            return None
        fraction = self._compute_fraction(position)
        low, high = self.get_value(self.low), self.get_value(self.high)
        side, end, direction = ("low", low, -1) if fraction < 0.5 else ("high", high, 1)
        outside = end + direction * (1 if isinstance(end, int) else 1e-9 * (high - low))
        if _EDGE_FRACTION < fraction < 1 - _EDGE_FRACTION or not _is_valid(parameter, outside):
            return None
        relation = "at" if low <= value <= high else "beyond"
        return (
            f"The best {name} lies {relation} the {side} edge of its range "
            f"({low:g} to {high:g}); a wider range may give a better result."
        )

    def shift_range(self, old_default: float, new_default: float, parameter: Parameter) -> Self:
        """Return the range that has the same position relative to `new_default`."""
        if not self.is_declared or old_default == new_default:
            return self
        offset = self._to_linear_scale(new_default) - self._to_linear_scale(old_default)
        return self._move_ends(offset, offset, parameter)

    def widen_range(self, best_value: Any, initial: Self, parameter: Parameter) -> Self:
        """Return the range with one end extended by a step, if `best_value` is near that end.

        A step is a quarter of the `initial` range, and at least a factor of 2 on a log scale.
        """
        if not self.is_declared or (position := self.find_position(best_value)) is None:
            return self
        width = self._to_linear_scale(initial.high) - self._to_linear_scale(initial.low)
        step = max(width / 4, math.log(2) if self.log else self.is_integer)
        limit, fraction = (_MAX_WIDENING_STEPS - 0.5) * step, self._compute_fraction(position)
        lowers = self._to_linear_scale(initial.low) - self._to_linear_scale(self.low) < limit
        raises = self._to_linear_scale(self.high) - self._to_linear_scale(initial.high) < limit
        lowers &= fraction <= _WIDENING_FRACTION
        raises &= fraction >= 1 - _WIDENING_FRACTION
        return self._move_ends(-step * lowers, step * raises, parameter)

    def find_extension_centre(self, previous: Self) -> Any:
        """Return the value in the middle of the interval that this range adds to `previous`."""
        ends = (self.low, previous.low) if self.low < previous.low else (previous.high, self.high)
        return self.get_value(self._from_linear_scale(sum(map(self._to_linear_scale, ends)) / 2))

    def _move_ends(self, low_offset: float, high_offset: float, parameter: Parameter) -> Self:
        low, high = (
            self._move_end(*move, parameter)
            for move in ((self.low, low_offset), (self.high, high_offset))
        )
        return replace(self, low=low, high=high) if low < high else self

    def _move_end(self, end: float, offset: float, parameter: Parameter) -> float:
        """Return `end` moved by `offset` on the range's scale, or unchanged if that is invalid."""
        moved = self._from_linear_scale(self._to_linear_scale(end) + offset)
        # A plain `float` annotation does not say that a value is a weight or a probability.
        moved = max(moved, 0) if end >= 0 else moved
        moved = min(moved, 1) if end <= 1 and not (self.log or self.is_integer) else moved
        moved = round(moved) if self.is_integer else float(f"{moved:.3g}")
        return moved if offset and _is_valid(parameter, moved) else end

    def _compute_fraction(self, position: float) -> float:
        low, high = self._to_linear_scale(self.low), self._to_linear_scale(self.high)
        return (self._to_linear_scale(position) - low) / (high - low)

    def _to_linear_scale(self, position: float) -> float:
        return math.log(position) if self.log else position

    def _from_linear_scale(self, scaled: float) -> float:
        return math.exp(scaled) if self.log else scaled

    def _round_position(self, position: float) -> float:
        return min(max(round(position) if self.is_integer else position, self.low), self.high)


def create_dimension(
    name: str, domain: SearchDomain, parameter: Parameter, is_declared: bool = False
) -> SearchDimension:
    """Return the dimension for a range or choices, which are validated against `parameter`."""
    if isinstance(domain, Range):
        low, high = (parameter.validate(name, float(end)) for end in (domain.low, domain.high))
        if not low < high:
            message = f"The range of {name} needs low < high, but is {low} to {high}."
            raise ParameterError(message, name)
        if domain.log and low <= 0:
            message = f"The range of {name} is logarithmic, so it needs low > 0, not {low}."
            raise ParameterError(message, name)
        return SearchDimension(low, high, domain.log, isinstance(low, int), is_declared=is_declared)
    values = [to_jsonable_python(parameter.validate(name, choice)) for choice in domain]
    choices = [value for index, value in enumerate(values) if value not in values[:index]]
    if not choices:
        raise ParameterError(f"The search for {name} needs at least one choice.", name)
    if all(map(_is_number, choices)):
        choices.sort()
    return SearchDimension(0, len(choices) - 1, choices=tuple(choices))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_valid(parameter: Parameter, value: float) -> bool:
    try:
        parameter.validate("", value)
    except ParameterError:
        return False
    return True
