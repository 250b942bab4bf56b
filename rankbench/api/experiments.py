"""The Python API for experiments: load, split, fit, evaluate and run."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from rankbench.base.defaults import adapt_defaults, get_given_params, list_derived_names
from rankbench.base.ranker import Ranker
from rankbench.base.registry import find_ranker, require_packages, validate_ranker_class
from rankbench.data.holdout import Holdout, Split
from rankbench.data.interactions import Interactions, normalize_interactions
from rankbench.data.load import load_dataset
from rankbench.data.splits import LazySplits, split_by_spec
from rankbench.errors import InputError
from rankbench.evaluation.evaluate import evaluate as evaluate_ranker
from rankbench.experiment.listener import Listener, WarningListener
from rankbench.experiment.run import run_experiment
from rankbench.experiment.spec_objects import RankerName, attach_classes, load_spec_with_objects
from rankbench.experiment.study import run_study
from rankbench.model.model import Model
from rankbench.model.training import fit_model
from rankbench.model.users import attach_holdouts
from rankbench.report.files import write_reports
from rankbench.report.notebook import DisplayedRuns, make_displayable
from rankbench.results.files import list_run_directories, read_results, read_study_index
from rankbench.results.schema import Results
from rankbench.runtime.threads import get_thread_count
from rankbench.spec.catalogue import DATASETS
from rankbench.spec.data import IN_MEMORY
from rankbench.spec.experiment import Experiment
from rankbench.spec.loader import load_spec
from rankbench.spec.study import Study

Location = str | PathLike[str]


class MetricValues(dict[str, float]):
    """The mean of each metric, by name.

    Attributes
    ----------
    per_user : dict of ndarray, each of shape (n_evaluated_users,)
        The ids under "user", and the values of each metric that is defined per user.
    """

    per_user: dict[str, Any]


def run(
    spec: Location | Mapping[str, Any],
    out: Location | None = None,
    *,
    overrides: Sequence[str] = (),
    threads: int | None = None,
    workers: int | None = None,
    job_threads: int | None = None,
    scheduler: str | None = None,
    fresh: bool = False,
    listener: Listener | None = None,
) -> Results | DisplayedRuns:
    """Run an experiment, as `rankbench run` does.

    Parameters
    ----------
    spec : path or dict
        In a dict, `data` may be Interactions, and a ranker may be a class or an instance.
    out : path, optional
        The run directory. Without it, nothing is written and nothing is resumed.
    overrides : sequence of str
        Changes to the spec, each as "KEY=VALUE".
    threads : int, optional
        The total over all workers. The default is all available cores.
    workers : int, optional
        The most jobs that run at once. The default is as many as threads and memory allow.
    job_threads : int, optional
        The threads of each job. The default depends on the data and the jobs, not on `workers`.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers then run the jobs.
    fresh : bool
        Whether to ignore cached jobs.
    listener : Listener, optional
        Receives progress events. By default, warnings go to `warnings.warn`.

    Returns
    -------
    Results, or a dict of them by name if the spec has `datasets`
        `results[label]` is one row of the table. Both have `to_latex` and `to_markdown`.
    """
    loaded, datasets, classes = load_spec_with_objects(spec, overrides)
    directory = None if out is None else Path(out)
    options: dict[str, Any] = {
        "threads": threads,
        "workers": workers,
        "job_threads": job_threads,
        "scheduler": scheduler,
        "fresh": fresh,
        "listener": listener or WarningListener(),
        "classes": classes,
        "publish": write_reports,
    }
    if isinstance(loaded, Study):
        runs = run_study(loaded, directory, datasets=datasets, **options)
    else:
        runs = [run_experiment(loaded, directory, dataset=datasets.get(loaded.name), **options)]
    if directory and not all(results.per_user for results in runs):  # unchanged, and not recomputed
        runs = [read_results(path, with_per_user=True) for path in list_run_directories(directory)]
    return _display_runs([attach_classes(one, classes) for one in runs], isinstance(loaded, Study))


def read_run(folder: Location) -> Results | DisplayedRuns:
    """Return what `run` returned for the directory `folder`. No code in it is executed."""
    runs = [read_results(path, with_per_user=True) for path in list_run_directories(Path(folder))]
    return _display_runs(runs, read_study_index(Path(folder)) is not None)


def load(source: Location | Sequence[Location], **options: Any) -> Interactions:
    """Read a named data set, or one or more files.

    Parameters
    ----------
    source : str, path or list of paths
        A name such as "ml-100k", or files, directories or globs.
    **options
        The keys of a spec's `data` section, such as `min_rating`.

    Returns
    -------
    Interactions
        Its `matrix` has shape (n_users, n_items).
    """
    key = "dataset" if isinstance(source, str) and source in DATASETS else "path"
    return Interactions.from_dataset(
        load_dataset(_parse_options(data={key: source, **options}).data)
    )


def split(data: Interactions, **options: Any) -> Holdout:
    """Split `data` once, with the options of `splits`, into `.train` and `.relevant`."""
    if len(all_splits := splits(data, **options)) > 1:
        count = len(all_splits)
        raise InputError(f"These options make {count} splits. Call splits() for all of them.")
    return all_splits[0].final


def splits(data: Interactions, **options: Any) -> Sequence[Split]:
    """Split `data` for each fold and repeat.

    Parameters
    ----------
    data : Interactions
    **options
        The keys of a spec's `split` section, and `refit`, `repeat_items`, `candidates` and
        `validation_in_history`.

    Returns
    -------
    sequence of Split
        Each is computed on access. It has the holdout `final` and, with `validation`, `tuning`.
    """
    _require_interactions(data, "A split")
    keys = {"refit", "repeat_items", "candidates", "validation_in_history"} & options.keys()
    protocol = {key: options.pop(key) for key in keys}
    experiment = _parse_options(split=options, **protocol)
    validate = experiment.split.validation is not None
    all_splits = split_by_spec(experiment, data.to_dataset(), validate)
    return LazySplits(partial(_get_attached_split, all_splits), len(all_splits))


def fit(
    ranker: str | type[Ranker] | Ranker,
    train: Interactions,
    /,
    *,
    seed: int | None = None,
    threads: int | None = None,
    stop_after: int | None = None,
    **params: Any,
) -> Model:
    """Fit a new ranker in the current process.

    Parameters
    ----------
    ranker : str, class or instance
        A name as in a spec, or a Ranker. An instance supplies parameters and is not modified.
    train : Interactions
    seed : int, default 0
        A spec's seed, which reproduces its first run, or the seed of a recorded fit.
    threads : int, optional
        The default is all available cores.
    stop_after : int, optional
        The last epoch to train. The learning rate schedule is unchanged, as with early stopping.
    **params
        The ranker's parameters. The defaults of the others may depend on the size of `train`.
        Any ranker accepts `device`, which sets `context.device`.

    Returns
    -------
    Model
    """
    options = {"seed": seed, "threads": threads, "stop_after": stop_after}
    if isinstance(ranker, RankerName):
        ranker = ranker.cls
    if isinstance(ranker, Ranker):
        cls = validate_ranker_class(type(ranker), type(ranker).__name__)
        params = get_given_params(ranker) | params
    else:
        name = getattr(ranker, "__name__", repr(ranker))
        cls = (
            find_ranker(ranker) if isinstance(ranker, str) else validate_ranker_class(ranker, name)
        )
        for option in options.keys() & cls.get_declared_parameters().keys():
            if options[option] is not None:
                raise InputError(
                    f"{option} is both an option of fit and a parameter of {cls.__name__}. Pass an "
                    f"instance to set the parameter: fit({cls.__name__}({option}=...), train)."
                )
    for option, minimum in (("seed", 0), ("stop_after", 1)):
        value = options[option]
        if value is not None and not (isinstance(value, Integral) and value >= minimum):
            raise InputError(f"{option} must be an integer of at least {minimum}, not {value!r}.")
    device = None
    if "device" in params.keys() - cls.get_declared_parameters().keys():
        device = _parse_options(device=params.pop("device")).device
    instance = cls(**params)
    require_packages(instance)
    _require_interactions(train, "fit")
    train, thread_count = normalize_interactions(train), get_thread_count(threads)
    if list_derived_names(instance):  # counting the items takes a pass over the pairs
        instance = adapt_defaults(instance, train)
    return fit_model(instance, train, seed or 0, thread_count, device, stop_after)


def evaluate(
    model: Model,
    holdout: Holdout,
    metrics: str | Sequence[str] = Experiment.model_fields["metrics"].default,
    *,
    threads: int | None = None,
) -> MetricValues:
    """Compute metrics on held-out data.

    Parameters
    ----------
    model : Model
        Fitted on `holdout.train`. A model that was fitted on a held-out pair raises InputError.
    holdout : Holdout
    metrics : str or sequence of str
        Names such as "auc" and "ndcg@10".
    threads : int, optional
        The default is all available cores.

    Returns
    -------
    MetricValues
        A dict of means, with the values of each user in `per_user`.
    """
    actual, expected = model.train, holdout.train
    id_pairs = (actual.user_ids, expected.user_ids), (actual.item_ids, expected.item_ids)
    if not all(np.array_equal(*pair) for pair in id_pairs):
        raise InputError("The model has other users or items. Fit it on this split's .train.")
    relevant = holdout.rankable[: len(expected.user_ids)]  # without the rows of newcomers
    if leaked := (actual.matrix > expected.matrix).multiply(relevant).count_nonzero():
        raise InputError(f"The model was fitted on {leaked:,} held-out rows. Fit it on .train.")
    names = [metrics] if isinstance(metrics, str) else metrics
    evaluation = evaluate_ranker(model.ranker, holdout, names, get_thread_count(threads))
    values = MetricValues({name: evaluation.compute_mean(name) for name in names})
    values.per_user = {"user": holdout.user_ids[evaluation.users], **evaluation.per_user}
    return values


def _display_runs(runs: Sequence[Results], is_study: bool) -> Results | DisplayedRuns:
    displayed = {results.name: make_displayable(results) for results in runs}
    return DisplayedRuns(displayed) if is_study else displayed[runs[0].name]


def _get_attached_split(splits: Sequence[Split], index: int) -> Split:
    return attach_holdouts(splits[index])


def _require_interactions(data: object, subject: str) -> None:
    if not isinstance(data, Interactions):
        raise InputError(
            f"{subject} needs Interactions, not {type(data).__name__}. They come from load, "
            "Interactions.from_frame or .from_matrix, or a split's .train."
        )


def _parse_options(**sections: Any) -> Experiment:
    """Validate options as part of a spec, so that they get the same rules and messages."""
    return load_spec({"data": {"dataset": IN_MEMORY}, "rankers": ["popularity"], **sections})
