"""Time every call of the Python API, with every ranker, split and metric, on two order logs.

    python benchmarks/library.py [ROWS...]

Rankers run one epoch with their other defaults. Compiling and loading kernels is excluded.
"""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import pandas as pd
import sklearn.feature_extraction.text  # noqa: F401
import torch  # noqa: F401  (so that no call's time includes an import)
from cases import get_epoch_params, get_fixed_params
from orders import EVENTS, FEATURES, FORMATS, SAMPLERS, SPLITS, Row, create_experiments, print_times

import rankbench as rb
from rankbench.base.entry_points import (
    METRIC_GROUP,
    RANKER_GROUP,
    get_installed_plugins,
    load_plugin,
)
from rankbench.base.histories import supports_histories
from rankbench.base.registry import find_ranker
from rankbench.runtime.stopwatch import Stopwatch

VARIANTS = [
    *({"sampler": sampler} for sampler in SAMPLERS),
    *({"optimizer": optimizer} for optimizer in ("adam", "newton")),
    {"backend": "torch"},
]


def time_call(name: str, function: Callable, /, *arguments, **options) -> Generator[Row, None, Any]:
    """Yield the name with the time of the call, and return the call's result."""
    with Stopwatch() as watch:
        result = function(*arguments, **options)
    yield name, watch.seconds
    return result


def time_data_calls(data: rb.Interactions) -> Iterator[Row]:
    for path in (*(f"orders.{suffix}" for suffix in FORMATS), "weekly"):
        yield from time_call(f"`load`, {path}", rb.load, path)
    yield from time_call("`load`, event types", rb.load, "events.csv", events=EVENTS)
    yield from time_call("`load`, with features", rb.load, "orders.csv", **FEATURES)
    frame, columns = pd.read_csv("orders.csv"), {"user": "customer", "item": "product"}
    yield from time_call("`from_frame`", rb.Interactions.from_frame, frame, **columns)
    yield from time_call("`from_matrix`", rb.Interactions.from_matrix, data.matrix)
    yield from time_call("`to_frame`", data.to_frame)
    others = {"random": {}, "100 candidates": {"candidates": 100}}
    for name, split in (others | SPLITS | {"held-out-items": {"method": "held-out-items"}}).items():
        splits = yield from time_call(f"`splits`, {name}", lambda x=split: [*rb.splits(data, **x)])
        if name not in ("random", "leave-random-out", "kfold", "three windows"):
            holdout = splits[0].final
            model = rb.fit("bpr", holdout.train, factors=64, epochs=1)
            yield from time_call(f"`evaluate`, {name}", rb.evaluate, model, holdout)


def time_ranker_calls(holdout: rb.Holdout) -> Iterator[Row]:
    train, history = holdout.train, rb.load("history.csv")
    yield from time_call("Encoding the features", lambda: train.item_features.matrix)
    for name in get_installed_plugins(RANKER_GROUP):
        if name in ("blend", "external") or "rankbench." not in find_ranker(name).__module__:
            continue
        params = get_fixed_params(name, **get_epoch_params(name, 1))
        model = yield from time_call(f"`fit`, `{name}`", rb.fit, name, train, **params)
        yield from time_call(f"`evaluate`, `{name}`", rb.evaluate, model, holdout)
        yield from time_call(f"`save`, `{name}`", model.save, name)
        model = yield from time_call(f"`load_model`, `{name}`", rb.load_model, name)
        if supports_histories(model.ranker):
            yield from time_call(f"New users, `{name}`", rb.recommend, model, history=history)
        if name in ("content-knn", "content-ridge", "hybrid-bpr"):
            yield from time_call(f"`add_items`, `{name}`", rb.add_items, model, "new-products.csv")
        if name in ("bpr", "item-knn", "ease", "content-knn", "sasrec"):
            yield from time_call(f"Similar items, `{name}`", rb.find_similar_items, model)
    for params in VARIANTS:
        resolved = get_fixed_params("bpr", epochs=1, **params)
        yield from time_call(f"`fit`, `bpr` {params}", rb.fit, "bpr", train, **resolved)


def time_model_calls(holdout: rb.Holdout) -> Iterator[Row]:
    model = rb.fit("bpr", holdout.train, factors=64, epochs=2)
    for name in get_installed_plugins(METRIC_GROUP):
        metric = name + "@10" * load_plugin(METRIC_GROUP, name).has_cutoff
        yield from time_call(f"`evaluate`, {metric}", rb.evaluate, model, holdout, metric)
    user, in_stock = model.train.user_ids[0], {"include_items": "in-stock.csv"}
    yield from time_call("`recommend`, one user", rb.recommend, model, users=user)
    lists = yield from time_call("`recommend`, all users", rb.recommend, model)
    yield from time_call("`recommend`, half of the items", rb.recommend, model, **in_stock)
    yield from time_call("`write` the lists", lists.write, "lists.csv")
    yield from time_call("`get_embeddings`", model.get_embeddings)


def time_run_calls() -> Iterator[Row]:
    yield from time_call("`run`, with its reports", rb.run, "orders.yaml", "plain")
    yield from time_call("`run`, by attribute", rb.run, create_experiments()["attributes"], "run")
    results = yield from time_call("`read_run`", rb.read_run, "run")
    yield from time_call("`to_latex`", results.to_latex, by="country")
    yield from time_call("`save_plots`", results.save_plots, "plots")


def time_all_calls() -> Iterator[Row]:
    data = rb.load("orders.csv", **FEATURES)
    yield from time_data_calls(data)
    yield from time_ranker_calls(holdout := rb.split(data))
    yield from time_model_calls(holdout)
    yield from time_run_calls()


if __name__ == "__main__":
    print_times(time_all_calls)
