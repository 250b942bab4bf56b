"""Load a spec that holds Python objects: Interactions as its data, and classes as its rankers."""

import inspect
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from pydantic_core import to_jsonable_python

from rankbench.base.defaults import get_given_params
from rankbench.base.ranker import Ranker
from rankbench.base.registry import validate_ranker_class
from rankbench.data.dataset import Dataset
from rankbench.data.interactions import Interactions
from rankbench.data.load import prepare_given_dataset
from rankbench.errors import InputError
from rankbench.experiment.plan import RankerClasses
from rankbench.results.schema import RankerResult, Results
from rankbench.spec.data import IN_MEMORY
from rankbench.spec.experiment import Experiment
from rankbench.spec.loader import load_spec_or_study
from rankbench.spec.study import Study


def load_spec_with_objects(
    spec: str | PathLike[str] | Mapping[str, Any], overrides: Sequence[str]
) -> tuple[Experiment | Study, dict[str, Dataset], RankerClasses]:
    """Return the spec with names instead of objects, its data by experiment, and its classes."""
    if not isinstance(spec, Mapping):
        return load_spec_or_study(spec, overrides), {}, {}
    classes: dict[str, type[Ranker]] = {}
    plain_spec, entries = _replace_data_with_name(spec), [spec]
    if isinstance(spec.get("datasets"), list | tuple):
        entries = spec["datasets"]
        plain_spec["datasets"] = list(map(_replace_data_with_name, entries))
    if isinstance(rows := spec.get("rankers"), list | tuple):
        plain_spec["rankers"] = [_replace_object_with_name(row, classes) for row in rows]
    loaded, datasets = load_spec_or_study(plain_spec, overrides), {}
    experiments = loaded.experiments if isinstance(loaded, Study) else [loaded]
    for entry, experiment in zip(entries, experiments, strict=False):  # --set may replace them
        if isinstance(entry, Mapping) and isinstance(data := entry.get("data"), Interactions):
            if experiment.data.dataset != IN_MEMORY:
                raise InputError("The data is in memory, so an override cannot name other data.")
            datasets[experiment.name] = prepare_given_dataset(data.to_dataset(), experiment.data)
    return loaded, datasets, classes


def _replace_data_with_name(section: Any) -> Any:
    """Return a copy of a spec or of an entry of `datasets`, without Interactions as its data."""
    if not isinstance(section, Mapping):
        return section
    if isinstance(data := section.get("data"), Interactions):
        return {**section, "data": {"dataset": IN_MEMORY}}
    if hasattr(data, "shape"):
        raise InputError("Pass data through Interactions.from_frame or Interactions.from_matrix.")
    return dict(section)


def _replace_object_with_name(row: Any, classes: dict[str, type[Ranker]]) -> Any:
    """Add the row's class to `classes`. An instance fixes its non-default parameters."""
    fields = dict(row) if isinstance(row, Mapping) else {"ranker": row}
    ranker = fields.get("ranker")
    if isinstance(ranker, RankerName):
        ranker = ranker.cls
    if isinstance(ranker, Ranker):
        declared = ranker.get_declared_parameters()
        fixed = {
            name: value
            for name, value in get_given_params(ranker).items()
            if declared[name].derive or value != declared[name].default
        }
        fields["params"] = to_jsonable_python(fixed) | fields.get("params", {})
        ranker = type(ranker)
    if not isinstance(ranker, type):
        return row
    name = ranker.__name__
    if classes.setdefault(name, prepare_class(ranker)) is not ranker:
        raise InputError(f"Two different classes are called {name}. Rename one.")
    return fields | {"ranker": name}


def prepare_class(cls: type) -> type[Ranker]:
    """Validate a ranker class, and make it ready to be sent to a worker."""
    ranker = validate_ranker_class(cls, cls.__name__)
    # A worker receives a script's class without the script's names, which annotations may use.
    for base in cls.__mro__:
        if base.__module__ == "__main__":
            base.__annotations__ = inspect.get_annotations(base, eval_str=True)
    return ranker


class RankerName(str):
    """The name of a class in the rows that `rankbench.run` returns, which `fit` can resolve."""

    cls: type[Ranker]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def attach_classes(results: Results, classes: RankerClasses) -> Results:
    """Return the results with a `RankerName` in each row whose ranker is one of `classes`."""

    def attach_class(row: RankerResult) -> RankerResult:
        if row.ranker not in classes:
            return row
        name = RankerName(row.ranker)
        name.cls = classes[row.ranker]
        return row.model_copy(update={"ranker": name})

    return results.model_copy(update={"rankers": tuple(map(attach_class, results.rankers))})
