"""The Python API for using a model: refit a run's ranker, add items and users, and recommend."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from rankbench.data.export import describe_escaped_ids, write_table
from rankbench.errors import InputError
from rankbench.experiment.listener import WarningListener
from rankbench.model.lists import check_list_memory, stream_recommendations
from rankbench.model.model import Model, load_model
from rankbench.model.request import ListOptions, build_request
from rankbench.model.storage import is_model_directory
from rankbench.model.tables import Recommendations

Location = str | PathLike[str]
_LISTENER = WarningListener()


def refit(
    directory: Location,
    ranker: str | None = None,
    *,
    fit_on: Literal["all", "train"] = "all",
    data: Location | None = None,
    trust: bool = False,
    threads: int | None = None,
    scheduler: str | None = None,
) -> Model:
    """Fit a ranker of a finished run again, as `rankbench fit` does.

    Parameters
    ----------
    directory : path
        The run directory.
    ranker : str, optional
        The label of a row. The default is the best one.
    fit_on : {"all", "train"}
        All the data, or the training set of the first split or of the latest window, which gives
        the evaluated model.
    data : path, optional
        The new location of the data, or newer data.
    trust : bool
        Whether to run the plugin files that the results name.
    threads : int, optional
        The default is all available cores or, with `scheduler`, the number that the run used.
    scheduler : str, optional
        The address of a Dask scheduler. One of its workers fits the model and sends it back.

    Returns
    -------
    Model
        It has the parameters, the seed and the number of epochs of the row's first run there.
    """
    from rankbench.experiment.recommend import fit_from_run

    settings = _get_settings(fit_on, data, trust, threads)
    return fit_from_run(Path(directory), ranker, scheduler=scheduler, **settings)


def add_items(model: Model, features: Any, **options: Any) -> Model:
    """Return a model that also scores new items, from their features. `model` is unchanged.

    Parameters
    ----------
    model : Model
        It must use item features, as `content-knn`, `content-ridge` and `hybrid-bpr` do.
    features : path, data frame, or matrix of shape (row_count, feature_count)
        A table with the columns of the training data's `item_features`, or rows that are already
        encoded. The rows of items that the model has are ignored.
    **options
        For a table, `id` and the keys of `item_features` that describe a file's layout, such as
        `separator`. For a matrix, the `ids` of its rows.

    Returns
    -------
    Model
        For `recommend`, `find_similar_items` and `get_embeddings`. It cannot be saved.
    """
    from rankbench.model.extension import extend_items  # imports DuckDB

    return extend_items(model, features, options, _LISTENER.warn)


def add_users(model: Model, features: Any, **options: Any) -> Model:
    """Return a model that also scores new users, from their features and any `history`.

    Parameters
    ----------
    model : Model
        It must use user features, as `hybrid-bpr` does.
    features, **options
        As for `add_items`. A known user's row replaces the stored features, which matters only
        when that user is scored from a history.

    Returns
    -------
    Model
    """
    from rankbench.model.extension import extend_users, read_user_features

    return extend_users(model, read_user_features(model, features, options, _LISTENER.warn))


def recommend(
    source: Model | Location,
    ranker: str | None = None,
    *,
    top: int = 10,
    users: Any = None,
    keep_seen: bool | None = None,
    keep_ties: bool = False,
    history: Any = None,
    include_items: Any = None,
    exclude_items: Any = None,
    fit_on: Literal["all", "train"] = "all",
    data: Location | None = None,
    trust: bool = False,
    threads: int | None = None,
) -> Recommendations:
    """Return each user's top items.

    A model fitted on a split's `.train` gives the lists that `evaluate` measures. A model fitted
    on all the data never offers an item that the user rated low, rejected or returned.

    Parameters
    ----------
    source : Model or path
        A model, a saved model, or a run directory, whose ranker is then fitted again.
    top : int
        The length of each list.
    users : id or iterable of ids, optional
        The default is all users of `history` if it is given, and otherwise of the model.
    keep_seen : bool, optional
        Whether a user's own items are eligible. The default follows the `repeat_items` of the run
        or the split, and is otherwise False.
    keep_ties : bool
        Whether to extend a list with the items that have the same score as its last item.
    history : path, data frame, Interactions or dict, optional
        The events of new users, or newer events of known users. A dict maps users to their items.
    include_items, exclude_items : path, iterable of ids or dict, optional
        The only items to offer, and items never to offer. A dict, or a file with a user column,
        has a list for each user.
    ranker, fit_on, data, trust
        As for `refit`. Only `trust` applies to a saved model.
    threads : int, optional
        The default is all available cores.

    Returns
    -------
    Recommendations
    """
    options = ListOptions(top, users, keep_seen, keep_ties, history, include_items, exclude_items)
    blocks = _stream_lists(source, options, True, ranker, fit_on, data, trust, threads)
    return Recommendations.concatenate(blocks)


def write_recommendations(
    source: Model | Location, path: Location, *, replace: bool = False, **options: Any
) -> int:
    """Write the lists of `recommend` to a file, holding only one block of users in memory.

    Parameters
    ----------
    source, **options
        As for `recommend`.
    path : path
        A name that ends in `.csv` or `.parquet`.
    replace : bool
        Overwrite the file even if it does not hold earlier recommendations.

    Returns
    -------
    int
        The number of rows.
    """
    Recommendations.check_path(Path(path), replace, "replace=True")
    list_options = ListOptions(**{k: options.pop(k) for k in options.keys() & ListOptions._fields})
    row_count = 0

    def count_rows(block: Recommendations) -> dict[str, Any]:
        nonlocal row_count
        row_count += len(block)
        return block.columns

    blocks = _stream_lists(source, list_options, False, **options)
    if escaped_ids := write_table(map(count_rows, blocks), Path(path)):
        _LISTENER.warn(describe_escaped_ids(escaped_ids))
    return row_count


def _stream_lists(
    source: Model | Location,
    options: ListOptions,
    is_collected: bool,
    ranker: str | None = None,
    fit_on: str = "all",
    data: Location | None = None,
    trust: bool = False,
    threads: int | None = None,
) -> Iterator[Recommendations]:
    if not isinstance(source, Model):
        if not isinstance(source, str | PathLike) or not isinstance(data, str | PathLike | None):
            raise InputError(
                "recommend takes a model, or the paths of a run directory and its data. For "
                "results or data in memory, make the model with "
                "fit(row.ranker, data, **row.params)."
            )
        if not is_model_directory(Path(source)):
            from rankbench.experiment.recommend import RunRefit

            run = RunRefit(Path(source), ranker, **_get_settings(fit_on, data, trust, threads))
            return run.stream_lists(options, is_collected)
        source = load_model(source, trust=trust)
    if (ranker, fit_on, data) != (None, "all", None):
        raise InputError("ranker, fit_on and data apply to a run directory, not to a model.")
    request = build_request(source.users, source.train, options, _LISTENER.warn)
    if is_collected:
        check_list_memory(request)
    return stream_recommendations(source, request, threads, _LISTENER.warn)


def _get_settings(
    fit_on: str, data: Location | None, trust: bool, threads: int | None
) -> dict[str, Any]:
    data = None if data is None else Path(data)
    return {
        "fit_on": fit_on,
        "data": data,
        "trust": trust,
        "threads": threads,
        "listener": _LISTENER,
    }
