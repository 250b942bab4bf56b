"""Run the conformance checks on a plugin, for `rankbench check` and `rankbench.check`."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

from threadpoolctl import threadpool_limits

from rankbench.base.conformance.checks import REQUIRED_CHECKS
from rankbench.base.conformance.feature_checks import FEATURE_CHECKS
from rankbench.base.conformance.fixture import ContractViolation, NotApplicable, RankerUnderTest
from rankbench.base.conformance.optional_checks import OPTIONAL_CHECKS
from rankbench.base.conformance.sampler_checks import SAMPLER_CHECKS
from rankbench.base.entry_points import UnknownPluginError, get_installed_plugins
from rankbench.base.ranker import Ranker
from rankbench.base.registry import (
    find_ranker,
    load_from_file,
    parse_file_reference,
    require_packages,
    validate_ranker_class,
)
from rankbench.base.sampler import BUILT_IN_SAMPLERS, SAMPLER_GROUP, Sampler, find_sampler

CHECKS = REQUIRED_CHECKS | OPTIONAL_CHECKS | FEATURE_CHECKS

CheckStatus = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. `reason` says what to change, or why it does not apply."""

    name: str
    description: str
    status: CheckStatus
    reason: str = ""


def check(ranker: str | type[Ranker | Sampler], /, **params: Any) -> None:
    """Assert that a ranker or a sampler conforms to its contract.

    Parameters
    ----------
    ranker : str or type
        A subclass of Ranker or Sampler, an installed name or `file.py:Class`. A sampler is
        checked inside `bpr`.
    **params
        Parameter values that replace its defaults.

    Raises
    ------
    AssertionError
        With each failed check and what to change.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if failures := [result for result in run_checks(ranker, params) if result.status == "failed"]:
        lines = (f"Failed: {result.description}.\n  {result.reason}" for result in failures)
        raise AssertionError("\n".join(lines))


def run_checks(
    ranker: str | type[Ranker | Sampler], params: Mapping[str, Any]
) -> Iterator[CheckResult]:
    """Yield the result of each check that applies, as soon as it finishes."""
    cls = find_ranker_or_sampler(ranker)
    if issubclass(cls, Sampler):
        checks = SAMPLER_CHECKS
        test = RankerUnderTest(find_ranker("bpr"), {**params, "sampler": cls})
    else:
        checks, test = CHECKS, RankerUnderTest(cls, params)
    require_packages(instance := test.create_ranker())
    for module in instance.requires():
        import_module(module)  # threadpool_limits affects only libraries that are loaded
    passed = set()
    for function, prerequisite in checks.items():
        name, description = function.__name__.removeprefix("check_"), str(function.__doc__)
        if prerequisite and prerequisite not in passed:
            yield CheckResult(name, description, "skipped")
        elif result := _run_check(function, test, cls):
            if result[0] == "passed":
                passed.add(function)
            yield CheckResult(name, description, *result)


def find_ranker_or_sampler(plugin: str | type) -> type[Ranker] | type[Sampler]:
    """Return the class for a class, a name or `file.py:Class`. A ranker's name has priority."""
    value: object = plugin
    if isinstance(plugin, str):
        if not (reference := parse_file_reference(plugin)):
            return _find_by_name(plugin)
        value = load_from_file(*reference, base=(Ranker, Sampler))
    if isinstance(value, type) and issubclass(value, Sampler):
        return find_sampler(value)
    return validate_ranker_class(value, plugin if isinstance(plugin, str) else repr(plugin))


def _find_by_name(name: str) -> type[Ranker] | type[Sampler]:
    try:
        return find_ranker(name)
    except UnknownPluginError:
        if name.rpartition("/")[2] not in {
            *BUILT_IN_SAMPLERS,
            *get_installed_plugins(SAMPLER_GROUP),
        }:
            raise
    return find_sampler(name)


def _run_check(
    function: Callable[[RankerUnderTest], None], test: RankerUnderTest, cls: type
) -> tuple[CheckStatus, str] | None:
    """Return the status and its reason, or None if the check is irrelevant to this ranker."""
    try:
        with threadpool_limits(1):
            function(test)
    except NotApplicable as error:
        return ("skipped", f"Not applicable: {error}") if error.args else None
    except ContractViolation as error:
        return "failed", str(error)
    except (Exception, SystemExit) as error:
        location = _locate_error(error, cls)
        return "failed", f"It raised {type(error).__name__}: {error}\n{location}"
    return "passed", ""


def _locate_error(error: BaseException, cls: type) -> str:
    """Return the innermost line of the traceback that is in the plugin's own files."""
    frames = traceback.extract_tb(error.__traceback__)
    files = {getattr(sys.modules.get(base.__module__), "__file__", None) for base in cls.__mro__}
    files -= {inspect.getfile(Ranker), inspect.getfile(Sampler)}
    frame = ([frame for frame in frames if frame.filename in files] or frames)[-1]
    return f"At {frame.filename}, line {frame.lineno}: {frame.line}"
