"""The plan of one row, which creates its jobs, and the outcome of running them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from pydantic_core import to_jsonable_python

from rankbench.base.data_size import DataSize
from rankbench.base.defaults import derive_defaults
from rankbench.base.parameters import SPLIT_PLACEHOLDER, Parameter
from rankbench.base.ranker import Ranker
from rankbench.base.registry import (
    find_sampler_files,
    parse_file_reference,
    resolve_sampler_path,
)
from rankbench.base.search_space import SearchDimension
from rankbench.errors import InputError, ParameterError
from rankbench.experiment.jobs.job import Job, JobResult, RankerCode
from rankbench.experiment.listener import Step
from rankbench.results.schema import Results, Trial
from rankbench.spec.experiment import Experiment
from rankbench.spec.stored_paths import decode_values, encode_values

if TYPE_CHECKING:
    from rankbench.base.sgd import SGDRanker

RankerClasses = Mapping[str, type[Ranker]]
"""Classes for names in a spec, which take precedence over the installed rankers."""


@dataclass(frozen=True)
class RunOutcome:
    """The trials and final fits of a ranker, or the reason why it has none."""

    label: str
    ranker: str
    family: str | None
    status: Literal["ok", "failed", "unavailable", "unsupported"]
    message: str = ""
    """The error, the command that installs the ranker, or why the protocol excludes it."""
    code: str = ""
    """The hash of the ranker's source files."""
    space: Mapping[str, SearchDimension] = field(default_factory=dict)
    fits: tuple[tuple[Job, JobResult], ...] = ()
    trials: tuple[Trial, ...] = ()
    notes: tuple[str, ...] = ()
    """Warnings about the search, such as a best value at the edge of its range."""
    exhausted: bool = False
    """Whether there was nothing to tune, or every setting was tried within the budget."""


@dataclass(frozen=True)
class RankerPlan:
    """One row of the result table, which creates that row's jobs."""

    experiment: Experiment
    label: str
    cls: type[Ranker]
    code: RankerCode
    fixed_params: dict[str, Any]
    space: dict[str, SearchDimension]
    trial_count: int
    run_count: int
    parent: RankerPlan | None = None
    """The row that `inherit` names."""
    inherited: frozenset[str] = frozenset()
    """The parameters whose values come from the same run of `parent`."""
    members: tuple[RankerPlan, ...] = ()
    """The rows that a blend combines."""
    member_jobs: tuple[Job, ...] = ()
    threads: int | None = None
    """The threads of each job, which are chosen once the data is read."""
    is_sanity_check: bool = False
    """Whether the row is not in the spec, and not shown."""

    def list_dependencies(self, split: int, run: int) -> list[Step]:
        """Return the final fits that a run needs: those of `members`, then that of `parent`."""
        plans = [*self.members, *filter(None, [self.parent])]
        return [plan.get_fit_step(split, min(run, plan.run_count - 1)) for plan in plans]

    def bind_dependencies(self, jobs: Sequence[Job]) -> RankerPlan:
        """Return the plan of one run, given the jobs of its `list_dependencies`."""
        params = self.fixed_params | {name: jobs[-1].params[name] for name in self.inherited}
        return replace(self, fixed_params=params, member_jobs=tuple(jobs[: len(self.members)]))

    def create_ranker(self, params: Mapping[str, Any]) -> Ranker:
        return self.cls(**resolve_sampler_path(params, self.code.directory))

    def get_parameters(self, params: Mapping[str, Any]) -> dict[str, Parameter]:
        """Return the declarations of the ranker and of the sampler that `params` names."""
        if samplers := find_samplers(self.cls, [params.get("sampler")], self.code.directory):
            return cast("type[SGDRanker]", self.cls).combine_parameters(samplers[0])
        return self.cls.get_declared_parameters()

    def adapt_space(self, size: DataSize) -> dict[str, SearchDimension]:
        """Return the search space, with each range moved like its parameter's default."""
        ranker = self.create_ranker(self.fixed_params)
        parameters, derived = ranker.get_declared_parameters(), derive_defaults(ranker, size)
        return self.space | {
            name: self.space[name].shift_range(getattr(ranker, name), value, parameters[name])
            for name, value in derived.items()
            if name in self.space
        }

    def resolve_params(
        self, point: Mapping[str, Any], size: DataSize | None = None
    ) -> dict[str, Any]:
        """Return the JSON value of every parameter at a point, for training data of `size`."""
        params = self.fixed_params | dict(point)
        try:
            ranker = self.create_ranker(params)
            resolved = dict(to_jsonable_python(ranker.params))
        except Exception:  # the ranker rejects this combination, which its trial will report
            return dict(to_jsonable_python(params))
        if any(find_sampler_files(params)):  # its path stays relative to the spec
            resolved["sampler"] = params["sampler"]
        return resolved | (derive_defaults(ranker, size) if size else {})

    def create_job(
        self, step: Step, params: dict[str, Any], seed: int, epochs: int | None = None
    ) -> Job:
        metrics, device = self.experiment.metrics, self.experiment.device
        paths, members = self.resolve_paths(params, step.split), self.member_jobs
        job = Job(step, self.code, params, seed, metrics, paths, device, epochs, members=members)
        batch = self.experiment.tune.batch if self.experiment.tune else 1
        batch_count = math.ceil(self.trial_count / batch) - step.number // batch
        chain_length = 1 + batch_count * (step.kind == "trial")
        is_member = any(self.label in row.members for row in self.experiment.rankers)
        return replace(
            job, threads=self.threads, chain_length=chain_length, is_blend_member=is_member
        )

    def restore_job(self, stored: Results, directory: Path, split: int, run: int) -> Job:
        """Return the job of a final fit that the results in `directory` record."""
        fits = stored[encode_values(self.label, directory)].fits
        run_count = len(fits) // len(stored.data.splits)
        fit = fits[split * run_count + min(run, run_count - 1)]
        params = decode_values(fit.params, directory)
        job = self.create_job(self.get_fit_step(split, fit.run), params, fit.seed, fit.epochs)
        members = (plan.restore_job(stored, directory, split, run) for plan in self.members)
        return replace(job, members=tuple(members), threads=fit.threads)

    def create_outcome(self) -> RunOutcome:
        row = self.label, self.code.name, self.cls.family
        return RunOutcome(*row, "ok", code=self.code.digest, space=self.space)

    def resolve_paths(self, params: dict[str, Any], split: int) -> dict[str, Path]:
        """Return the parameters that are Paths. Like the data, they are relative to the spec."""
        parameters, paths = self.get_parameters(params), {}
        for name, value in params.items():
            if isinstance(value, str) and isinstance(parameters[name].validate(name, value), Path):
                path = Path(value.replace(SPLIT_PLACEHOLDER, str(split + 1)))
                paths[name] = (self.code.directory / path.expanduser()).resolve()
        return paths

    def create_representative_jobs(self) -> list[Job]:
        """Return jobs whose parameters together name every file that any job of the row can."""
        choices = ((name, value) for name, one in self.space.items() for value in one.choices)
        points = [{}, *({name: value} for name, value in choices if isinstance(value, str))]
        settings = [self.resolve_params(point) for point in points]
        steps = [self.get_fit_step(split, 0) for split in range(self.experiment.split.count)]
        return [self.create_job(step, params, 0) for step in steps for params in settings]

    def find_input_files(self) -> set[Path]:
        """Return the files that another machine needs: a plugin's, and those that Paths name."""
        sources = self.code.sources
        jobs = self.create_representative_jobs()
        has_sampler_file = any(map(parse_file_reference, self.code.samplers))
        has_file = has_sampler_file or parse_file_reference(self.code.name)
        files = sources.plugin_files if sources and has_file else []
        paths = (path for job in jobs for path in job.paths.values())
        return {*files, *filter(Path.is_file, paths)}

    def get_fit_step(self, split: int, run: int) -> Step:
        return Step(self.label, "fit", split, run, run)

    def get_steps(self, split: int, run: int) -> list[Step]:
        """Return the trials and the final fit of one run on one split."""
        trials = [Step(self.label, "trial", split, index, run) for index in range(self.trial_count)]
        return [*trials, self.get_fit_step(split, run)]


def find_samplers(cls: type[Ranker], names: list[Any], directory: Path) -> list[Any]:
    """Return the classes for those values of a ranker's `sampler` that are not None."""
    if not (names := [name for name in names if name is not None]):
        return []
    from rankbench.base.sampler import find_sampler  # imports Numba
    from rankbench.base.sgd import SGDRanker

    if not issubclass(cls, SGDRanker):  # a plugin's parameter with another meaning
        return []
    try:
        if invalid := [name for name in names if not isinstance(name, str)]:
            raise InputError(f"sampler should be a name or file.py:Class, not {invalid[0]!r}.")
        return [find_sampler(name, directory) for name in names]
    except InputError as error:
        raise ParameterError(str(error), "sampler") from None
