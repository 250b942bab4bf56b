"""Resolve and validate a spec's rankers, before any data is read."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from pydantic_core import to_jsonable_python

from rankbench.base.defaults import list_derived_names
from rankbench.base.entry_points import MissingPackageError, UnknownPluginError
from rankbench.base.histories import explain_unsupported_histories
from rankbench.base.parameters import SPLIT_PLACEHOLDER, Range
from rankbench.base.ranker import Ranker
from rankbench.base.registry import (
    find_ranker,
    require_packages,
    resolve_sampler_path,
)
from rankbench.base.search_space import SearchDimension, create_dimension
from rankbench.errors import InputError, ParameterError, suggest_name
from rankbench.evaluation.metrics import parse_metric
from rankbench.experiment.jobs.job import RankerCode, describe_error
from rankbench.experiment.jobs.sources import find_sources
from rankbench.experiment.plan import RankerClasses, RankerPlan, RunOutcome, find_samplers
from rankbench.rankers.baselines.blend import Blend
from rankbench.rankers.baselines.external import External
from rankbench.spec.experiment import Experiment
from rankbench.spec.ranker import BLEND, RankerSpec

MAX_JOBS = 100_000


def plan_rankers(
    experiment: Experiment, classes: RankerClasses | None = None
) -> tuple[list[RankerPlan], list[RunOutcome]]:
    """Validate the spec's metrics and rankers.

    Returns
    -------
    plans
        One for each ranker that can run, after those of the rows that it depends on.
    unavailable
        One for each optional ranker whose package is missing, each ranker that cannot score the
        histories that the protocol gives it, and each row that depends on one of these.
    """
    for index, metric in enumerate(experiment.metrics):
        with _locate_spec_error(experiment, "metrics", index):
            parse_metric(metric)
    rows: dict[str, RankerPlan | RunOutcome] = {}
    for spec in experiment.sort_rankers():
        with _locate_spec_error(experiment, *spec.key_path, spec=spec):
            rows[spec.label] = _plan_row(experiment, spec, classes or {}, rows)
    plans = [row for row in rows.values() if isinstance(row, RankerPlan)]
    unavailable = [row for row in rows.values() if isinstance(row, RunOutcome)]
    jobs_per_split = sum((plan.trial_count + 1) * plan.run_count for plan in plans)
    if (job_count := experiment.split.count * jobs_per_split) > MAX_JOBS:
        raise experiment.create_error(
            (),
            f"This spec makes {job_count:,} jobs, and the limit is {MAX_JOBS:,}. "
            "Reduce tune.trials, runs, split.repeats, split.folds or split.windows.",
        )
    return plans, unavailable


def add_popularity(plans: list[RankerPlan]) -> list[RankerPlan]:
    """Append `popularity` if it has no row, so that a learned ranker below it gets a warning."""
    has_learned_ranker = any(plan.cls.family != "baseline" for plan in plans)
    if not has_learned_ranker or any(plan.code.name == "popularity" for plan in plans):
        return plans
    spec = RankerSpec(ranker="popularity", label="popularity (sanity check)")
    popularity = _plan_ranker(plans[0].experiment, spec, find_ranker(spec.ranker), False, {})
    return [*plans, replace(popularity, trial_count=0, is_sanity_check=True)]


def _plan_row(
    experiment: Experiment,
    spec: RankerSpec,
    classes: RankerClasses,
    rows: Mapping[str, RankerPlan | RunOutcome],
) -> RankerPlan | RunOutcome:
    """Return the row's plan, or why it cannot run. `rows` has the rows that it depends on."""
    family, dependencies = None, {}
    try:
        cls = classes.get(spec.ranker) or find_ranker(spec.ranker, experiment.directory)
        family = cls.family
        for label in spec.dependencies:
            if isinstance(row := rows[label], RunOutcome):
                message = f"It depends on {label}, which is {row.status}. {row.message}"
                return RunOutcome(spec.label, spec.ranker, family, row.status, message)
            dependencies[label] = row
        plan = _plan_ranker(experiment, spec, cls, spec.ranker in classes, dependencies)
    except (MissingPackageError, UnknownPluginError) as error:
        if not spec.optional:
            raise
        return RunOutcome(spec.label, spec.ranker, family, "unavailable", str(error))
    if reason := _explain_unsupported_protocol(plan):
        return replace(plan.create_outcome(), status="unsupported", message=reason)
    return plan


def _plan_ranker(
    experiment: Experiment,
    spec: RankerSpec,
    cls: type[Ranker],
    is_object: bool,
    dependencies: Mapping[str, RankerPlan],
) -> RankerPlan:
    """Plan one row. `is_object` says that the spec held `cls` itself instead of a name."""
    parent = None if spec.inherit is None else dependencies[spec.inherit]
    inherited: frozenset[str] = frozenset()
    if parent:
        spec, inherited = _inherit_params(spec, cls, parent)
    if experiment.device and "device" in cls.get_declared_parameters().keys() - spec.search.keys():
        spec = spec.model_copy(update={"params": {"device": experiment.device} | spec.params})
    directory, choices = experiment.directory.resolve(), spec.search.get("sampler")
    names = [spec.params.get("sampler"), *(choices if isinstance(choices, list) else ())]
    names += parent.code.samplers if parent and "sampler" in inherited else ()
    samplers = find_samplers(cls, names, directory)
    sampler_names = tuple(name for name in names if samplers and name is not None)
    ranker = cls(**resolve_sampler_path(spec.params, directory))
    to_jsonable_python(ranker.params)  # raises now, since workers and results need them as JSON
    require_packages(ranker)
    if spec.search and not experiment.tune:
        raise InputError(f"{spec.label} has a search, so the spec needs `tune: {{trials: N}}`.")
    space = _create_space(ranker, spec) if experiment.tune else {}
    trial_count = experiment.tune.trials if experiment.tune and space else 0
    has_files = not is_object or _is_importable(cls)
    sources = find_sources(cls, *samplers, libraries=ranker.requires()) if has_files else None
    plan = RankerPlan(
        experiment,
        spec.label,
        cls,
        RankerCode(spec.ranker, directory, sources, cls if is_object else None, sampler_names),
        spec.params,
        space,
        trial_count or int(experiment.early_stopping is not None),
        1 if ranker.deterministic and not space else experiment.runs,  # a search is random too
        parent,
        inherited,
    )
    if inherited:  # each run has other values
        plan = replace(plan, run_count=experiment.runs)
    plan.create_representative_jobs()  # raises now if a path is invalid
    if isinstance(ranker, Blend):
        return _plan_blend(plan, spec, [dependencies[label] for label in spec.members])
    return _validate_external(plan) if cls is External else plan


def _inherit_params(
    spec: RankerSpec, cls: type[Ranker], parent: RankerPlan
) -> tuple[RankerSpec, frozenset[str]]:
    """Return `spec` with the parent's fixed values, and the names of its tuned ones.

    Only parameters that `cls` has are inherited, so the parent may be another ranker.
    """
    sampler = (parent.fixed_params | spec.params).get("sampler")
    owners = [cls, *find_samplers(cls, [sampler], parent.code.directory)]
    names = {name for one in owners for name in one.get_declared_parameters()} - spec.params.keys()
    fixed = {name: value for name, value in parent.fixed_params.items() if name in names}
    # A search derives its defaults from a smaller training set than a final fit would.
    derived = list_derived_names(parent.create_ranker(parent.fixed_params)) if parent.space else ()
    tuned = frozenset(names & {*parent.space, *parent.inherited, *derived})
    return spec.model_copy(update={"params": fixed | spec.params}), tuned


def _plan_blend(plan: RankerPlan, spec: RankerSpec, members: list[RankerPlan]) -> RankerPlan:
    """A blend has one trial, which chooses its weights, and as many runs as any member."""
    if "rankers" in spec.search:
        raise ParameterError("rankers cannot be searched. Use `sweep` instead.", "rankers")
    if spec.ranker != BLEND or plan.parent:
        raise InputError(f"Write {spec.label} as `ranker: {BLEND}`, without `inherit`.")
    for member in members:
        if issubclass(member.cls, Blend | External):
            message = f"{member.label} cannot be blended, because its ranker is {member.code.name}."
            raise ParameterError(message, "rankers")
    return replace(
        plan,
        members=tuple(members),
        trial_count=plan.trial_count if plan.space else int(spec.params.get("weights") is None),
        run_count=max(member.run_count for member in members),
    )


def _explain_unsupported_protocol(plan: RankerPlan) -> str:
    experiment = plan.experiment
    if plan.cls is External:  # its file has scores for held-out users, who have rows in `train`
        has_newcomers = experiment.split.new_user_history is not None
        return "external cannot score the newcomers of new_user_history." if has_newcomers else ""
    if not experiment.needs_histories:
        return ""
    return explain_unsupported_histories(plan.create_ranker(plan.fixed_params))


def _validate_external(plan: RankerPlan) -> RankerPlan:
    """A file of scores is valid for one split: its system trained on the others' test sets."""
    split_count, params = plan.experiment.split.count, plan.resolve_params({})
    if split_count > 1 and SPLIT_PLACEHOLDER not in params["path"]:
        raise ParameterError(
            f"each of the {split_count} splits needs a file of its own. "
            f"Put {SPLIT_PLACEHOLDER} in the path.",
            "path",
        )
    for split in range(split_count):
        if not (path := plan.resolve_paths(params, split)["path"]).is_file():
            raise ParameterError(f"there is no file {path}.", "path")
    if plan.space:
        raise InputError(f"{plan.label} cannot be tuned: its system has seen the validation set.")
    return replace(plan, trial_count=0)


def _create_space(ranker: Ranker, spec: RankerSpec) -> dict[str, SearchDimension]:
    parameters = ranker.get_declared_parameters()
    taken = {*spec.params, *spec.search}
    domains = dict(ranker.search_space(taken=taken)) if spec.inherit is None else {}
    for name, search in spec.search.items():
        if name not in parameters:
            message = f"Unknown parameter {name!r}. {suggest_name(name, parameters)}"
            raise ParameterError(message, name)
        domains[name] = tuple(search) if isinstance(search, list) else Range(**dict(search))
    return {
        name: create_dimension(name, domains[name], parameters[name], name not in spec.search)
        for name in sorted(domains)
    }


def _is_importable(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return cls.__module__ != "__main__" and getattr(module, cls.__qualname__, None) is cls


@contextmanager
def _locate_spec_error(
    experiment: Experiment, *keys: str | int, spec: RankerSpec | None = None
) -> Iterator[None]:
    """Add the spec's file and the line of `keys` to any error that the block raises."""
    try:
        yield
    except InputError as error:
        message = str(error)
        if spec and isinstance(error, ParameterError):
            section = "search" if error.name in spec.search else "params"
            is_swept = spec.series and spec.series.parameter == error.name
            keys += ("sweep" if is_swept else section, error.name)
            message = f"{spec.label}: {message}"
        raise experiment.create_error(keys, message) from None
    except Exception as error:  # from a plugin's own code
        message = f"The plugin raised an error during set-up: {describe_error(error)}"
        raise experiment.create_error(keys, message) from error
