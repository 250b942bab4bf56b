"""Features in specs, splits and runs."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scripted_runs import inline_executor  # noqa: F401

import rankbench as rb
from rankbench.results.files import check_output
from rankbench.spec.catalogue import DATASETS

ORDERS = "user,item,time\n" + "".join(
    f"u{user},i{(user + 3 * step) % 8},{10 * step + user}\n"
    for user in range(8)
    for step in range(4)
)
ITEMS = "sku,brand,price\n" + "".join(f"i{item},b{item % 2},{item}\n" for item in range(8))


@pytest.fixture
def spec(tmp_path):
    (directory := tmp_path / "shop").mkdir()
    (directory / "orders.csv").write_text(ORDERS)
    (directory / "items.csv").write_text(ITEMS)
    (directory / "spec.yaml").write_text(
        "data:\n  path: orders.csv\n"
        "  item_features: {path: items.csv, id: sku, categorical: [brand], numeric: [price]}\n"
        "rankers: [popularity]\n"
    )
    return directory / "spec.yaml"


def test_nothing_after_a_cut_decides_a_vocabulary_or_a_scale():
    events = [("u", "a", 1), ("v", "b", 2), ("u", "c", 3), ("v", "new", 9), ("w", "a", 9)]
    data = rb.Interactions.from_frame(pd.DataFrame(events, columns=["user", "item", "time"]))

    def split_with(brand, price, title, age):
        items = [("a", "x", 1, "red"), ("b", "y", 2, "red lamp"), ("c", "x", 3, "desk")]
        frame = pd.DataFrame([*items, ("new", brand, price, title)], columns=[*"ibpt"])
        users = pd.DataFrame({"user": [*"uvw"], "age": [20, 40, age]})
        with_items = data.with_item_features(frame, categorical="b", numeric="p", text="t")
        return rb.split(with_items.with_user_features(users), method="time", test=0.4)

    first, second = split_with("x", 4, "red", 30), split_with("z", 500, "blue lamp", 90)
    for name in ("item_features", "user_features"):
        left, right = getattr(first.train, name), getattr(second.train, name)
        assert left.names == right.names
        assert np.array_equal(left.matrix.toarray(), right.matrix.toarray())
    new_item = second.relevant.item_features
    row = dict(zip(new_item.names, new_item.matrix.toarray()[3], strict=True))
    assert row == {"b=x": 0, "b=y": 0, "p": 5, "t:desk": 0, "t:lamp": 1, "t:red": 0}


def test_held_out_items_have_features_but_decide_no_vocabulary():
    data = rb.Interactions.from_matrix(np.ones((3, 10)))
    data = data.with_item_features(
        pd.DataFrame({"id": range(10), "tags": [f"all|t{n}" for n in range(10)]})
    )
    train = rb.split(data, method="held-out-items", test=0.2).train
    is_trained = train.users_per_item > 0
    assert train.item_features.names == (
        *(f"tags=t{n}" for n in np.flatnonzero(is_trained)),
        "tags=all",
    )
    assert np.array_equal(train.item_features.matrix.sum(axis=1), 1 + is_trained)


def test_histories_of_held_out_users_have_their_own_features():
    data = rb.Interactions.from_matrix(np.ones((10, 5))).with_user_features(np.arange(10)[:, None])
    holdout = pickle.loads(pickle.dumps(rb.split(data, method="held-out-users", test=0.2)))
    assert holdout.history.user_features.matrix.toarray().ravel().tolist() == list(range(10))
    assert not holdout.history.user_features.matrix.data.flags.writeable


def test_cache_key_depends_on_features_and_the_split_digest_does_not():
    data = rb.Interactions.from_matrix(np.ones((3, 5)))
    first, same, other = (rb.split(data.with_item_features(np.eye(5) * n)) for n in (1, 1, 2))
    assert first.compute_cache_key() == same.compute_cache_key() != other.compute_cache_key()
    assert first.digest() == other.digest() == rb.split(data).digest()


def test_row_order_and_unmatched_rows_do_not_change_the_digest(spec):
    def compute_digest(text):
        (spec.parent / "items.csv").write_text(text)
        data = rb.load(spec.parent / "orders.csv", item_features=str(spec.parent / "items.csv"))
        return data.to_dataset().digest

    header, *rows = ITEMS.splitlines()
    assert compute_digest("\n".join([header, "other,b9,1", *rows[::-1]])) == compute_digest(ITEMS)
    assert compute_digest(ITEMS.replace("b1,7", "b1,8")) != compute_digest(ITEMS)


def test_directory_of_events_may_hold_the_feature_file(spec):
    data = rb.load(spec.parent, item_features={"path": spec.parent / "items.csv"})
    assert (len(data), data.item_features.names) == (32, ("brand=b0", "brand=b1", "price"))


@pytest.mark.usefixtures("inline_executor")
def test_run_records_its_feature_file_and_notices_a_change(spec, tmp_path):
    out = spec.parent / "out"
    results = rb.run(spec, out)
    assert results.spec["data"]["item_features"]["path"] == "../items.csv"
    assert "Item features: Found a row for 8 of 8 items." in results.data.notes
    assert str(tmp_path) not in json.dumps(results.spec)
    with pytest.raises(rb.InputError, match="the run's own data"):
        check_output(spec.parent / "items.csv", out)

    moved = shutil.copytree(spec.parent, tmp_path / "moved")
    (spec.parent / "items.csv").write_text(ITEMS.replace("b1,7", "b1,8"))
    assert not rb.verify(out).passed
    assert rb.verify(out, data=moved / "orders.csv").passed
    with pytest.warns(match="held other results"):
        assert rb.run(spec, out).data.digest != results.data.digest


def test_run_never_overwrites_its_feature_file(spec):
    (spec.parent / "items.csv").rename(spec.parent / "table.csv")
    with pytest.raises(rb.InputError, match=r"table\.csv is an input of this run"):
        rb.run(
            spec, spec.parent, overrides=[f"data.item_features.path={spec.parent / 'table.csv'}"]
        )


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"path": "x.csv", "item_features": {"text": "a"}}, "item_features: needs a path"),
        ({"dataset": "gowalla", "user_features": {}}, "user_features: needs a path"),
        ({"dataset": "ml-1m", "item_features": {"header": True}}, "applies to your own files"),
        ({"path": "x.csv", "item_features": {"path": "y", "txt": "a"}}, "Did you mean 'text'"),
    ],
)
def test_invalid_section_is_refused_before_any_data_is_read(section, message):
    with pytest.raises(rb.InputError, match=message):
        rb.run({"data": section, "rankers": ["popularity"]})


FLAGS = "|0|1" + "|0" * 16 + "|1"
NAMED_FILES = {
    "ml-100k": f"1|Café (1990)|||url{FLAGS}\n2|Desk (2000)|||url|1{'|0' * 18}\n".encode("latin-1"),
    "ml-1m": "1::Café (1990)::Action|Western\n2::Desk (2000)::\n".encode("latin-1"),
    "ml-10m": "1::Café (1990)::Action|Western\n2::Desk (2000)::(no genres listed)\n".encode(),
    "ml-20m": 'movieId,title,genres\n1,"Café, (1990)",Action|Western\n2,Desk (2000),\n'.encode(),
}


def install_named_files(name, content, directory, monkeypatch):
    """Replace a named data set by two ratings and this file of items, with no URL to download."""
    named = DATASETS[name]
    ratings, items = (
        replace(file, url="unused.zip", member_checksum=None)
        for file in (named.sources[0], named.attributes["item"].file)
    )
    attributes = {"item": replace(named.attributes["item"], file=items)}
    changes = {"sources": (ratings,), "row_count": 0, "attributes": attributes}
    monkeypatch.setitem(DATASETS, name, replace(named, **changes))
    monkeypatch.setenv("RANKBENCH_DATA", str(directory))
    monkeypatch.setenv("RANKBENCH_CACHE", str(directory / "cache"))
    (directory / name).mkdir()
    (directory / name / ratings.file_name).write_text("user,item\n1,1\n1,2\n")
    (directory / name / items.file_name).write_bytes(content)
    return directory / name / items.file_name


@pytest.mark.parametrize("name", NAMED_FILES)
def test_movielens_has_genres_years_and_titles(name, tmp_path, monkeypatch):
    path = install_named_files(name, NAMED_FILES[name], tmp_path, monkeypatch)
    sent = pickle.dumps(rb.load(name))
    path.unlink()  # as on a cluster's worker
    features = pickle.loads(sent).item_features
    assert features.names == ("genres=Action", "genres=Western", "year", "title:café", "title:desk")
    assert features.matrix.toarray().tolist() == [[1, 1, -1, 1, 0], [0, 0, 1, 0, 1]]


def test_lastfm_has_the_tags_of_each_artist(tmp_path, monkeypatch):
    content = b"userID\tartistID\ttagID\tday\n5\t1\t7\t1\n6\t1\t7\t1\n5\t2\t8\t1\n"
    install_named_files("lastfm", content, tmp_path, monkeypatch)
    features = rb.load("lastfm").item_features
    assert features.names == ("tags=7", "tags=8")
    assert features.matrix.toarray().tolist() == [[1, 0], [0, 1]]


def test_columns_of_a_named_data_set_can_be_chosen(tmp_path, monkeypatch):
    install_named_files("ml-1m", NAMED_FILES["ml-1m"], tmp_path, monkeypatch)
    data = rb.load("ml-1m", item_features={"categorical": "year", "report_only": "genres"})
    assert data.item_features.names == ("year=1990", "year=2000")
    assert data.to_dataset().item_attributes.table.report_only == {"genres"}


def test_unused_attributes_of_a_named_data_set_change_nothing(tmp_path, monkeypatch):
    path = install_named_files("ml-1m", b"\0 not a table", tmp_path, monkeypatch)
    without = rb.load("ml-1m", item_features=False)
    assert without.item_features is None
    for _ in range(2):  # with an unreadable file, and then with none
        data = rb.load("ml-1m")
        assert data.to_dataset().digest == without.to_dataset().digest
        assert rb.split(data).compute_cache_key()
        path.unlink(missing_ok=True)


def test_synthetic_category_predicts_which_items_a_user_has():
    data = rb.load("synthetic", synthetic={"users": 200, "items": 240})
    users, items = (
        f.matrix[:, f.slices["category"]] for f in (data.user_features, data.item_features)
    )
    has_same_category = (users @ items.T).toarray() > 0
    matrix = data.matrix.toarray()
    assert matrix[has_same_category].mean() > 3 * matrix[~has_same_category].mean()
