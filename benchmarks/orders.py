"""Generate order logs with text ids and ISO dates, and print timings for several log sizes."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path

from rankbench.data.database import open_database

FORMATS = ("csv", "csv.gz", "parquet", "jsonl")
SAMPLERS = ("popularity", "hardest", "adaptive")
SPLITS = {
    **{
        method: {"method": method}
        for method in ("leave-random-out", "leave-last-out", "time", "held-out-users", "kfold")
    },
    "three windows": {"method": "time", "test": "90d", "windows": 3},
    "next item": {"method": "time", "targets": "next"},
    "newcomers": {"method": "time", "test": 0.9, "new_user_history": 1},
}
EVENTS = {"column": "event", "weights": {"view": 1, "purchase": 5}, "targets": ["purchase"]}
FEATURES = {
    "item_features": {
        "path": "products.csv",
        "categorical": ["brand", "tags"],
        "numeric": ["price"],
        "text": ["title"],
    },
    "user_features": {"path": "customers.csv", "categorical": ["country"], "numeric": ["age"]},
}
Row = tuple[str, float]


def create_spec(*rankers: object, **settings: object) -> dict:
    """Return a spec for the log, by default with two epochs of BPR."""
    rankers = rankers or ({"ranker": "bpr", "params": {"factors": 64, "epochs": 2}},)
    data = {} if "datasets" in settings else {"data": {"path": "orders.csv"}}
    return data | {"rankers": list(rankers)} | settings


def create_experiments() -> dict[str, dict]:
    """Return specs that each add one feature to `create_spec()`."""
    (bpr,) = create_spec()["rankers"]
    featured = {"path": "orders.csv"} | FEATURES
    blend = {"ranker": "blend", "params": {"rankers": ["bpr", "item-knn"]}}
    tuning = {"tune": {"trials": 4}, "runs": 1}
    datasets = [{"name": x, "data": {"path": f"orders.{x}"}} for x in ("csv", "parquet")]
    return {
        "repeats": create_spec(bpr, "buy-again", split=SPLITS["time"], repeat_items="allow"),
        "event types": create_spec(data={"path": "events.csv", "events": EVENTS}),
        "held-out items": create_spec(
            "content-ridge", data=featured, split={"method": "held-out-items"}
        ),
        "attributes": create_spec(
            data=featured,
            metrics=["ndcg@10", "auc", "diversity@10"],
            group_by=["country", "age", "tags", "price"],
        ),
        "sweep": create_spec(bpr | {"sweep": {"factors": [16, 32, 64]}}),
        "tuned blend": create_spec(bpr, "item-knn", blend, **tuning),
        "study": create_spec(datasets=datasets),
    }


def write_orders(row_count: int) -> None:
    """Write the log in several forms to the working directory, with attributes and requests."""

    def sample_long_tail(stream: int, size: int) -> str:
        return f"((hash(range * 8 + {stream}) / 2 ** 64) ** 2 * {size})::INT"

    def select_products(prefix: str, count: int) -> str:
        words = ", ".join(f"'w' || {sample_long_tail(n, 20_000)}" for n in range(3, 8))
        return f"""
            SELECT '{prefix} ' || range AS product, 'b' || {sample_long_tail(0, 500)} AS brand,
                   concat('t', {sample_long_tail(1, 40)}, '|t', range % 7) AS tags,
                   {sample_long_tail(2, 900)} AS price, concat_ws(' ', {words}) AS title
            FROM range({count + 1})"""

    user_count, item_count = row_count // 50, row_count // 200
    orders = f"""
        SELECT 'customer-' || {sample_long_tail(0, user_count)} AS customer,
               'SKU ' || {sample_long_tail(1, item_count)} AS product,
               TIMESTAMP '2020-01-01' + to_seconds({sample_long_tail(2, 10**8)}) AS date
        FROM range({row_count})"""
    queries = {f"orders.{suffix}": orders for suffix in FORMATS} | {
        "events.csv": f"""
            SELECT *, if(second(date) < 15, 'purchase', 'view') AS event FROM ({orders})""",
        "history.csv": f"""
            SELECT * REPLACE ('new-' || customer AS customer) FROM ({orders})
            WHERE hash(customer) % 10 = 0""",
        "products.csv": select_products("SKU", item_count),
        "new-products.csv": select_products("NEW", item_count // 10),
        "in-stock.csv": f"SELECT 'SKU ' || range * 2 AS product FROM range({item_count // 2})",
        "customers.csv": f"""
            SELECT 'customer-' || range AS customer, 'c' || {sample_long_tail(0, 30)} AS country,
                   18 + {sample_long_tail(1, 60)} AS age
            FROM range({user_count + 1})""",
    }
    with open_database() as database:
        for name, query in queries.items():
            database.execute(f"COPY ({query}) TO '{name}'")
        weekly = f"SELECT *, strftime(date, '%Y-%W') AS week FROM ({orders})"
        database.execute(f"COPY ({weekly}) TO 'weekly' (FORMAT csv, PARTITION_BY week)")
    Path("orders.yaml").write_text(json.dumps(create_spec()))


def print_times(measure: Callable[[], Iterator[Row]], large_count: int = 2_000_000) -> None:
    """Print a Markdown table with one column per row count on the command line."""
    columns = {}
    for row_count in map(int, sys.argv[1:] or (100_000, large_count)):
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            write_orders(row_count)
            columns[f"{row_count:,} rows"] = times = dict(measure())
    print(f"| Seconds | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in times:
        print(f"| {name} | {' | '.join(f'{column[name]:.3f}' for column in columns.values())} |")
