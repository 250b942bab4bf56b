"""The `split` section of a spec."""

import re
from collections.abc import Collection
from datetime import date, datetime
from typing import Annotated, Any, Literal, TypeGuard

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
)
from pydantic_core import PydanticCustomError

from rankbench.spec.section import NestedValueError, Section

LEAVE_OUT_METHODS = ("leave-random-out", "leave-last-out")
HELD_OUT_METHODS = ("held-out-users", "held-out-items")
TEMPORAL_METHODS = ("time", "leave-last-out")
_METHODS_BY_SETTING = {
    "test": ("random", "time", *HELD_OUT_METHODS, *LEAVE_OUT_METHODS),
    "folds": ("kfold",),
    "round": ("random", "kfold", *HELD_OUT_METHODS, *LEAVE_OUT_METHODS),
    "repeats": ("random", "kfold", "leave-random-out", *HELD_OUT_METHODS),
    "history": ("held-out-users",),
    "windows": ("time",),
    "new_user_history": ("time",),
    "targets": ("time",),
}
DEFAULT_HISTORY = 0.8
_DEFAULTS = {"test": 0.2, "folds": 5, "round": "up", "history": DEFAULT_HISTORY}
_DEFAULT_TEST_SIZES = {"held-out-users": 0.1, **dict.fromkeys(LEAVE_OUT_METHODS, 1.0)}

_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(s|min|h|d|w)")
_UNITS = {
    "s": (1, "second"),
    "min": (60, "minute"),
    "h": (3600, "hour"),
    "d": (86_400, "day"),
    "w": (604_800, "week"),
}


def parse_duration(text: str) -> float:
    """Return the seconds of a duration such as 30d."""
    amount, unit = _split_duration(text)
    return amount * _UNITS[unit][0]


def _split_duration(text: str) -> tuple[float, str]:
    if not (match := _DURATION.fullmatch(text)) or not float(match[1]):
        message = "Input should be a duration such as 30d (in s, min, h, d or w)"
        raise PydanticCustomError("duration", message)
    return float(match[1]), match[2]


def _format_duration(text: str) -> str:
    amount, unit = _split_duration(text)
    return _UNITS[unit][1] if amount == 1 else f"{amount:.12g} {_UNITS[unit][1]}s"


def _check_duration(text: str) -> str:
    _split_duration(text)
    return text


SplitSize = float | datetime | date | Annotated[str, AfterValidator(_check_duration)]
"""A fraction below 1, a number of items or of users, the time of a cut, or a duration."""


def is_fraction(size: SplitSize | None) -> TypeGuard[float]:
    """Return whether `size` is a number strictly between 0 and 1."""
    return isinstance(size, float | int) and 0 < size < 1


class SplitSpec(Section):
    """How rows are held out. Setting a key that does not apply to `method` is an error."""

    method: Literal[
        "random",
        "leave-random-out",
        "leave-last-out",
        "time",
        "kfold",
        "held-out-users",
        "held-out-items",
        "given",
    ] = "random"
    """`given` is set automatically for data that consists of training and test files."""
    test: SplitSize | None = Field(default=None, validate_default=True)
    """A fraction of each user's items (default 0.2). With `time`, a fraction of all rows, a date,
    or a duration such as 30d. With the leave-out methods, a number of items (default 1). With
    `held-out-users`, a fraction (default 0.1) or a number of users. With `held-out-items`, a
    fraction (default 0.2) or a number of items."""
    validation: SplitSize | None = None
    """In the same units as `test`. A fraction refers to all rows or, if `test` is a date or a
    duration, to the rows before the test cut. Default: 0.1. If `test` is a count, 1 with the
    leave-out methods and `test` with the held-out methods. If `test` is a duration, `test`."""
    folds: int | None = Field(default=None, ge=2, le=100, validate_default=True)
    """The number of folds of `kfold`. Default: 5."""
    round: Literal["up", "down"] | None = Field(default=None, validate_default=True)
    """How a fraction is rounded to a number of held-out items. Default: up."""
    seed: NonNegativeInt = 0
    """The seed of the split and of sampled candidates."""
    repeats: PositiveInt = Field(default=1, le=1000)
    """The number of independent splits, each tuned on its own validation rows."""
    history: float | None = Field(default=None, gt=0, lt=1, validate_default=True)
    """With `held-out-users`, the fraction of each one's items that is input. Default: 0.8."""
    windows: PositiveInt | None = Field(default=None, le=100)
    """With `time`, the number of consecutive test periods. Each trains on all that precedes it."""
    new_user_history: NonNegativeInt | None = None
    """With `time`, also evaluate the users who are new after the cut, given this many of their
    first events. With `targets: next`, the minimum number of events before their last one."""
    targets: Literal["all", "next"] | None = None
    """With `time`, `next` tests only each user's last event after the cut, given all the events
    that precede it. Default: all events after the cut are tested."""

    @property
    def needs_histories(self) -> bool:
        """Whether the method scores some users from events that are not trained on."""
        has_newcomers = self.new_user_history is not None
        return self.method == "held-out-users" or self.targets == "next" or has_newcomers

    @property
    def count(self) -> int:
        """The number of splits."""
        return self.repeats * (self.folds or self.windows or 1)

    @property
    def main_index(self) -> int:
        """The split whose parameters are used for a model: the latest window, or the first."""
        return (self.windows or 1) - 1

    @property
    def validation_size(self) -> SplitSize:
        """`validation`, or its default."""
        if self.validation is not None:
            return self.validation
        if self.test is None or is_fraction(self.test):
            return 0.1
        if self.method in LEAVE_OUT_METHODS:
            return 1
        return self.test if self.method in HELD_OUT_METHODS or isinstance(self.test, str) else 0.1

    def format_description(self) -> str:
        """Return a phrase for a caption that states what is held out for testing."""
        test = self.test
        size = f"{test * 100:g}%" if is_fraction(test) else None
        if self.method == "given":
            return "given training and test files"
        if self.method == "time":
            next_item = ", predicting each user's last event after the cut from all that precede it"
            return self._describe_cut(size) + next_item * (self.targets == "next")
        latest = self.method == "leave-last-out"
        if self.method == "kfold":
            phrase = f"{self.folds} folds of each user's items"
        elif self.method == "held-out-users":
            users = f"{size} of the users" if size else f"{test:,.0f} user{'s' * (test != 1)}"
            phrase = (
                f"{users} held out, with {(self.history or 0) * 100:g}% of their items as input"
            )
        elif self.method == "held-out-items":
            items = f"{size} of the items" if size else f"{test:,.0f} item{'s' * (test != 1)}"
            phrase = f"{items} held out with all their rows"
        elif size:
            phrase = f"{'the latest' if latest else 'a random'} {size} of each user's items"
            phrase += f" held out (rounded {self.round})"
        elif test == 1:
            phrase = "each user's latest item" if latest else "one random item of each user"
            phrase += " held out"
        else:
            phrase = f"{test:g} {'latest' if latest else 'random'} items of each user held out"
        return phrase + (f", {self.repeats} times" if self.repeats > 1 else "")

    def _describe_cut(self, percentage: str | None) -> str:
        test = self.test
        if isinstance(test, str):
            return f"the latest {_format_duration(test)} held out"
        if percentage:
            return f"the latest {percentage} of all rows held out"
        cut = f"{test:.15g}" if isinstance(test, float) else str(test).removesuffix(" 00:00:00")
        return f"cut in time at {cut}"

    def apply_protocol(
        self, files: Collection[str], refit: bool, repeat_items: str, validation_in_history: bool
    ) -> SplitSpec:
        """Return the effective section under a spec's other settings.

        `files` names the given parts of presplit data, such as "train". Raises `NestedValueError`
        if the settings conflict.
        """
        split, has_validation_file = self._resolve_method(bool(files)), "validation" in files
        if has_validation_file and self.validation is not None:
            message = "data.validation already gives the validation rows. Remove this key."
            raise NestedValueError(("split", "validation"), message)
        if not refit and not has_validation_file and self.validation is None:
            message = "false needs split.validation, which sets the rows that the final fit omits."
            raise NestedValueError(("refit",), message)
        if repeat_items not in ("exclude", "allow"):
            message = f"should be exclude or allow, not {repeat_items!r}."
            raise NestedValueError(("repeat_items",), message)
        if repeat_items == "allow" and split.method not in (*TEMPORAL_METHODS, "given"):
            message = "allow needs split.method time or leave-last-out, or given files."
            raise NestedValueError(("repeat_items",), message)
        if validation_in_history:
            if split.method not in (*TEMPORAL_METHODS, "given") or "test_history" in files:
                message = "needs split.method time or leave-last-out, or plain given files."
                raise NestedValueError(("validation_in_history",), message)
            if refit:
                message = "needs refit: false, because a refit trains on the validation rows."
                raise NestedValueError(("validation_in_history",), message)
        return split

    def _resolve_method(self, is_presplit: bool) -> SplitSpec:
        if self.method == "given" and not is_presplit:
            raise NestedValueError(("split", "method"), "given needs data.train and data.test.")
        if self.method == "given" or not is_presplit:
            return self
        if extra_keys := sorted(self.model_fields_set - {"validation", "seed"}):
            message = "the data is presplit, so only validation and seed apply. Remove this key."
            raise NestedValueError(("split", extra_keys[0]), message)
        return SplitSpec(method="given", validation=self.validation, seed=self.seed)

    @field_validator(*_METHODS_BY_SETTING)
    @classmethod
    def _resolve_for_method(cls, value: Any, info: ValidationInfo) -> Any:
        """Fill in the method's default, or reject a setting that the method does not have."""
        name, method = str(info.field_name), info.data.get("method")
        methods = _METHODS_BY_SETTING[name]
        if method in methods:
            default = _DEFAULT_TEST_SIZES.get(method) if name == "test" else None
            return (default or _DEFAULTS.get(name)) if value is None else value
        if method and value != cls.model_fields[name].default:
            raise ValueError(f"does not apply to method: {method}, only to {', '.join(methods)}.")
        return value

    @field_validator("test", "validation")
    @classmethod
    def _check_size(cls, size: SplitSize | None, info: ValidationInfo) -> SplitSize | None:
        method, test = info.data.get("method"), info.data.get("test")
        if size is None or method is None:
            return size
        if is_fraction(size):
            if method == "leave-random-out" and info.field_name == "test":
                raise ValueError("is a number of items here. For a fraction, use method: random.")
            if is_fraction(test) and size + test >= 1:
                raise ValueError("leaves no training rows: test and validation sum to 1 or more.")
            return size
        is_valid, alternative = False, ""
        if method == "time":
            is_valid = not isinstance(size, float) or size >= 1
            alternative = ", a date or a duration"
        elif method in (*LEAVE_OUT_METHODS, *HELD_OUT_METHODS):
            is_valid = isinstance(size, float) and size >= 1 and size.is_integer()
            alternative = " or a count"
        if not is_valid:
            expected = f"a fraction between 0 and 1{alternative}"
            raise ValueError(f"must be {expected} with method: {method}.")
        return size

    @field_validator("windows")
    @classmethod
    def _check_windows(cls, count: int | None, info: ValidationInfo) -> int | None:
        test, validation = info.data.get("test"), info.data.get("validation")
        if count is None or count == 1:
            return count
        if not (validation is None or is_fraction(validation) or isinstance(validation, str)):
            raise ValueError("needs split.validation as a fraction or a duration, not as a date.")
        if is_fraction(test) and round(count * test, 9) >= 1:
            raise ValueError(f"leaves no training rows: {count} times test: {test:g} is 1 or more.")
        return count
