"""New items and new users of a model, from their features."""

import io
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import FeatureSumRanker
from scripted_runs import inline_executor  # noqa: F401
from typer.testing import CliRunner

import rankbench as rb
from rankbench.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ITEMS = pd.DataFrame(
    {
        "sku": [f"i{n}" for n in range(44)],
        "brand": [f"b{n // 13 % 3}" for n in range(44)],
        "price": np.arange(44.0) % 7,
        "title": [f"lamp{n % 5} desk{n % 3}" for n in range(44)],
        "image": [[n % 4 / 8, 0.25] for n in range(44)],
    }
)
COLUMNS = {"categorical": "brand", "numeric": "price", "text": "title", "vector": "image"}
USERS = pd.DataFrame({"user": [f"u{n}" for n in range(66)]})
USERS["brand"] = [f"b{n % 3}" for n in range(66)]
USERS["email"] = [f"private{n}@example.org" for n in range(66)]
VISITORS = pd.DataFrame({"user": ["first", "second", "unknown"], "brand": ["b0", "b1", "other"]})


class BrandRanker(FeatureSumRanker):
    """A user is the sum of their items' features, plus 100 for the brand that they name."""

    def compute_user_factors(self, histories):
        factors = histories.matrix @ histories.item_features.matrix.toarray()
        if features := histories.user_features:
            factors[:, :3] += 100 * features.matrix[:, features.slices["brand"]].toarray()
        return factors

    def uses_user_features(self):
        return True


@pytest.fixture(scope="module")
def data(log):
    data = rb.Interactions.from_frame(log, min_rating=4, min_user_items=3)
    data = data.with_user_features(USERS, categorical=["brand", "email"])
    return data.with_item_features(ITEMS, **COLUMNS)


@pytest.fixture(scope="module")
def profiles(data):
    return rb.fit(BrandRanker, data)


def reload_model(model, directory, **options):
    model.save(directory, **options)
    return rb.load_model(directory, ranker=type(model.ranker))


def get_scores(model, **options):
    lists = rb.recommend(model, top=99, **options).to_frame()
    return lists.pivot(index="user", columns="item", values="score")


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.mark.parametrize("name", ["content-knn", "content-ridge"])
def test_a_loaded_model_scores_a_new_item_like_its_held_out_twin(name, data, tmp_path):
    holdout = rb.split(data, method="held-out-items", test=0.2)
    held_out_ids = holdout.train.item_ids[holdout.candidate_items]
    model = (
        rb.fit(name, holdout.train, neighbours=5) if "knn" in name else rb.fit(name, holdout.train)
    )
    twins = ITEMS[ITEMS.sku.isin(held_out_ids)].assign(sku=lambda frame: "new-" + frame.sku)
    twins.to_csv(tmp_path / "new.csv", sep=";", index=False)
    loaded = reload_model(model, tmp_path / "model")
    expected, actual = get_scores(model), get_scores(rb.add_items(loaded, tmp_path / "new.csv"))
    assert set(expected.columns) == set(held_out_ids)  # the evaluated lists
    np.testing.assert_allclose(actual["new-" + expected.columns], expected, atol=1e-6)
    pd.testing.assert_frame_equal(actual[expected.columns], expected)
    pd.testing.assert_frame_equal(get_scores(loaded), expected)


def test_new_items_are_encoded_with_the_training_vocabulary(profiles, data, tmp_path):
    new = pd.DataFrame({"sku": ["x", "y", "i1"], "brand": ["b1|unseen", "unseen", "b2"]})
    with warnings.catch_warnings(record=True, action="always") as caught:
        extended = rb.add_items(reload_model(profiles, tmp_path), new.assign(price=[6, None, 0]))
    messages = " ".join(str(warning.message) for warning in caught)
    for part in (
        "no column 'title'",
        "1 value of 'brand' that the model does not know, such as 'unseen'",
        "Added 2 new items",
        "of 1 item that",
        "1 of 2 items, such as 'y'",
    ):
        assert part in messages
    prices = ITEMS.price[ITEMS.sku.isin(data.item_ids)]
    expected = dict.fromkeys(data.item_features.names, 0)
    expected |= {"brand=b1": 1, "price": (6 - prices.mean()) / prices.std(ddof=0)}
    items = extended.get_embeddings().items
    assert list(items.id[-2:]) == ["x", "y"]
    assert items.embedding[-2] == pytest.approx(list(expected.values()))
    np.testing.assert_array_equal(items.embedding[:-2], profiles.ranker.item_factors)


@pytest.mark.parametrize("ranker", ["content-knn", "content-ridge", BrandRanker])
def test_a_new_item_has_similar_items_and_can_be_in_a_history(ranker, data, tmp_path):
    loaded = reload_model(rb.fit(ranker, data), tmp_path, include_users=False)
    twin = ITEMS[ITEMS.sku == "i14"]
    extended = rb.add_items(rb.add_items(loaded, twin.assign(sku="x")), ITEMS.tail(2))
    assert list(rb.find_similar_items(extended, "x", top=1).similar_item) == ["i14"]
    assert "x" in rb.find_similar_items(extended, "i14", top=3).similar_item
    scores = get_scores(extended, history={"visitor": ["x", "i1"]})
    assert set(scores.columns) == {*data.item_ids, "i42", "i43"} - {"i1"}
    with pytest.raises(rb.StateError, match="Save the original model"):
        extended.save(tmp_path)


def test_an_added_item_is_not_offered_to_users_whose_rows_of_it_were_filtered(log, tmp_path):
    rows = [["u1", "i40", 5, 0], ["u2", "i40", 1, 0], ["u3", "i41", 1, 0], ["u65", "i42", 5, 0]]
    log = pd.concat([log, pd.DataFrame(rows, columns=log.columns)])
    data = rb.Interactions.from_frame(log, min_rating=4, min_user_items=4, min_item_users=2)
    model = rb.fit("content-ridge", data.with_item_features(ITEMS, **COLUMNS))
    extended = rb.add_items(reload_model(model, tmp_path), ITEMS)
    for keep_seen, hidden in (False, log), (True, log[log.rating == 1]):
        is_hidden = get_scores(extended, keep_seen=keep_seen).isna().stack()
        assert set(is_hidden.index[is_hidden]) == set(zip(hidden.user, hidden.item, strict=True))


@pytest.mark.parametrize("include_users", [True, False])
def test_new_users_are_scored_from_their_features_and_events(profiles, tmp_path, include_users):
    loaded = reload_model(profiles, tmp_path, include_users=include_users)
    extended = rb.add_users(loaded, VISITORS)
    scores = get_scores(extended, users=VISITORS.user)
    items = ITEMS.set_index("sku").loc[scores.columns]
    for user, brand in ("first", "b0"), ("second", "b1"):
        assert list(scores.loc[user]) == list(100 * (items.brand == brand))
    popularity = pd.Series(profiles.popularity, profiles.train.item_ids)
    assert list(scores.loc["unknown"]) == list(popularity[scores.columns])
    assert set(extended.get_embeddings().users.id) & set(VISITORS.user) == {"first", "second"}
    both = get_scores(extended, history={"first": ["i1"], "anonymous": ["i1"]})
    actual = both.loc["first"] - both.loc["anonymous"]
    np.testing.assert_allclose(actual, scores.loc["first"].drop("i1"), atol=1e-4)


def test_stored_features_apply_to_known_users_who_are_folded_in(profiles, data, tmp_path):
    assert "u61" not in data.user_ids  # the k-core dropped this user
    for model in profiles, reload_model(profiles, tmp_path):
        for options in {"users": ["u1", "u61"]}, {"history": {"u1": ["i39"], "u61": ["i39"]}}:
            lists = rb.recommend(model, top=1, **options)
            assert list(ITEMS.set_index("sku").brand[lists.item]) == ["b1", "b1"]
            assert lists.score.min() > 90


def test_a_model_without_users_has_none_of_their_features(profiles, tmp_path):
    for include_users in True, False:
        loaded = reload_model(profiles, tmp_path, include_users=include_users)
        content = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        assert (b"private" in content) == (b'"u1"' in content) == include_users
        assert bool(loaded.features.users.matrix.nnz) == include_users


def test_a_model_keeps_no_features_that_its_ranker_ignores(data, tmp_path):
    for name in "popularity", "random":
        rb.fit(name, data).save(tmp_path)
        assert not list(tmp_path.glob("*features*"))


def test_a_torch_plugin_with_features_is_saved(data, tmp_path):
    torch = pytest.importorskip("torch")

    class Towers(rb.TorchRanker):
        family, epochs = "pairwise", 1

        def build_module(self, train):
            self.features = torch.tensor(train.item_features.matrix.toarray())
            sizes = {"users": len(train.user_ids), "features": len(train.item_features.names)}
            return torch.nn.ParameterDict({k: torch.randn(size, 4) for k, size in sizes.items()})

        def compute_embeddings(self):
            return self.module["users"], self.features @ self.module["features"]

        def compute_loss(self, batch):
            users, items = self.compute_embeddings()
            return -(users[batch.users] * items[batch.positives]).mean()

    class WithNewItems(Towers):
        def compute_arrays(self):
            return super().compute_arrays() | {"feature_factors": self.module["features"]}

        def compute_item_factors(self, features):
            return features @ self.feature_factors

    class WithModuleScores(Towers):
        def compute_scores(self, users):
            user_vectors, item_vectors = self.compute_embeddings()
            return (user_vectors[users] @ item_vectors.T).tanh()

    model = rb.fit(WithModuleScores, data)
    loaded = reload_model(reload_model(model, tmp_path), tmp_path)
    pd.testing.assert_frame_equal(get_scores(loaded), get_scores(model))
    loaded = reload_model(rb.fit(WithNewItems, data), tmp_path)
    scores = get_scores(
        rb.add_items(loaded, ITEMS[1:2].assign(sku="x")), users="u1", keep_seen=True
    )
    np.testing.assert_allclose(scores["x"], scores["i1"], atol=1e-5)


def test_a_matrix_of_features_needs_ids_and_the_same_columns(data, tmp_path):
    matrix = np.random.default_rng(0).random((len(data.item_ids), 3))
    model = reload_model(rb.fit("content-ridge", data.with_item_features(matrix)), tmp_path)
    scores = get_scores(rb.add_items(model, matrix[:1], ids=["x"]), users="u1", keep_seen=True)
    np.testing.assert_array_equal(scores["x"], scores[data.item_ids[0]])
    for source, options, message in [
        (matrix, {}, "needs the ids of its rows"),
        (matrix[:1, :2], {"ids": ["x"]}, "has 2 columns, but the model has 3 item features"),
        (ITEMS, {}, "only as a matrix"),
    ]:
        with pytest.raises(rb.InputError, match=message):
            rb.add_items(model, source, **options)


def test_unusable_input_is_an_error(profiles, data):
    with pytest.raises(rb.InputError, match="have 3 components, which are not the 2"):
        rb.add_items(profiles, pd.DataFrame({"sku": ["x"], "image": [[0.5, 0.5, 0.5]]}))
    with pytest.raises(rb.InputError, match=r"none of the columns .*'brand'"):
        rb.add_items(profiles, pd.DataFrame({"sku": ["x"], "colour": ["red"]}))
    with pytest.raises(rb.InputError, match="EASE does not score items from their features"):
        rb.add_items(rb.fit("ease", data), ITEMS)
    with pytest.raises(rb.InputError, match="cannot score users from their features"):
        rb.add_users(rb.fit("content-ridge", data), USERS)


@pytest.mark.usefixtures("inline_executor")
def test_commands_take_files_of_new_items_and_users(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, frame in {"log": log, "items": ITEMS, "users": USERS, "visitors": VISITORS}.items():
        frame.to_csv(f"{name}.csv", index=False)
    data = {"path": "log.csv", "item_features": {"path": "items.csv", **COLUMNS}}
    data["user_features"] = {"path": "users.csv", "categorical": "brand"}
    rb.run({"data": data, "rankers": [f"{__file__}:BrandRanker"]}, "run")
    invoke("fit", "run", "--output", "model", "--trust")
    item_options = "--trust", "--item-features", "items.csv"
    options = *item_options, "--user-features", "visitors.csv"
    extended = rb.add_users(rb.add_items(rb.load_model("model", trust=True), ITEMS), VISITORS)
    expected = rb.recommend(extended, users=VISITORS.user, top=44).to_frame()
    assert "i43" in set(expected.item)
    for source in "model", "run":
        output = invoke("recommend", source, *options, "--top", 44, "--output", "-").stdout
        pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(output)), expected, check_dtype=False)
    output = invoke("similar", "model", *item_options, "--item", "i43", "--output", "-").stdout
    expected = rb.find_similar_items(extended, "i43").similar_item
    assert list(pd.read_csv(io.StringIO(output)).similar_item) == list(expected)
    invoke("embeddings", "model", *options, "--output", "vectors")
    assert pl.read_parquet("vectors/items.parquet")["id"][-1] == "i43"
    assert pl.read_parquet("vectors/users.parquet")["id"][-1] == "second"
