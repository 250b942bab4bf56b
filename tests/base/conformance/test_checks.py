"""Each conformance check is tested with rankers that fail it and no other check."""

from copy import copy
from threading import Lock
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import PositiveFloat
from sklearn.metrics import roc_auc_score

from rankbench import InputError, Ranker, RankerError, SequenceRanker, check, param
from rankbench.base.conformance import optional_checks
from rankbench.base.conformance.fixture import ClusteredData
from rankbench.base.conformance.runner import CHECKS, run_checks
from rankbench.base.entry_points import RANKER_GROUP, get_installed_plugins
from rankbench.base.registry import find_missing_default_packages, find_ranker


class Conforming(Ranker):
    family = "baseline"
    scale: PositiveFloat = param(1.0, low=0.5, high=2)

    def fit(self, train, context):
        seen = train.matrix.toarray()
        self._scores = self.scale * seen @ (seen.T @ seen)
        self.postprocess(train, context)

    def postprocess(self, train, context):
        pass

    def score(self, users):
        return self._scores[users]


class Transposed(Conforming):
    def score(self, users):
        return self._scores[users].T


class Squeezed(Conforming):
    def score(self, users):
        return self._scores[users].squeeze()


class Raises(Conforming):
    def postprocess(self, train, context):
        train.matrix.nonsense()


class NotANumber(Conforming):
    def postprocess(self, train, context):
        self._scores[3, 5] = np.nan


class Infinite(Conforming):
    def postprocess(self, train, context):
        self._scores[3, 5] = np.inf


class Unseeded(Conforming):
    def postprocess(self, train, context):
        self._scores += np.random.default_rng().random(self._scores.shape)


class CentersBatch(Conforming):
    def score(self, users):
        return self._scores[users] - self._scores[users].mean(axis=0)


class SortsUsers(Conforming):
    def score(self, users):
        return self._scores[np.sort(users)]


class ModifiesMatrix(Conforming):
    def postprocess(self, train, context):
        train.matrix.data *= 2


class ReplacesMatrixData(Conforming):
    def postprocess(self, train, context):
        train.matrix.data = train.weights


class WritesSameValues(Conforming):
    def postprocess(self, train, context):
        train.weights[:] = train.weights


class DividesByCounts(Conforming):
    def postprocess(self, train, context):
        with np.errstate(invalid="ignore"):
            self._scores /= train.matrix.sum(axis=0)


class OmitsTrailingItems(Conforming):
    def postprocess(self, train, context):
        self._scores = self._scores[:, : train.matrix.indices.max() + 1]


class FalselyDeterministic(Conforming):
    deterministic = True

    def postprocess(self, train, context):
        self._scores += 9 * context.rng.random(self._scores.shape)


class DrawsByThread(Conforming):
    def postprocess(self, train, context):
        self._scores += 9 * context.rng.spawn(context.threads)[-1].random(self._scores.shape)


class SharesBuffer(Conforming):
    thread_safe = True

    def postprocess(self, train, context):
        self._buffer = np.empty_like(self._scores)

    def score(self, users):
        return np.take(self._scores, users, axis=0, out=self._buffer[: len(users)])


class ScoresOnlyAfterFit(Conforming):
    def fit(self, train, context):
        list(context.epochs(5))
        super().fit(train, context)


class CachesStaleScores(Conforming):
    _cached = None

    def postprocess(self, train, context):
        for _ in context.epochs(5):
            self._scores = self._scores * 2

    def score(self, users):
        self._cached = self._scores if self._cached is None else self._cached
        return self._cached[users]


class SearchesInvalidValue(Conforming):
    scale = param(1.0, low=0, high=2)


class DerivesInvalidValue(Conforming):
    scale = param(1.0, derive=lambda size: 5000 - size.item_count)


class DerivesWithError(Conforming):
    scale = param(1.0, derive=lambda size: size.users)


class NegatesScores(Conforming):
    def postprocess(self, train, context):
        self._scores *= -1


class Unpersonalized(Conforming):
    def postprocess(self, train, context):
        self._scores[:] = train.matrix.sum(axis=0)


class SortsEvents(Conforming):
    def postprocess(self, train, context):
        train.events.items.sort()


class AssumesTimestamps(Conforming):
    def postprocess(self, train, context):
        train.events.times.max()


class IgnoresCpuDevice(Conforming):
    def postprocess(self, train, context):
        self._device = context.device

    def describe_device(self):
        return "cuda"


class StaleDeviceScorer(Conforming):
    def postprocess(self, train, context):
        self._device = context.device

    def device_scorer(self):
        return lambda users: SimpleNamespace(cpu=lambda: self._scores[users] / 2)


class LogsNaN(Conforming):
    def postprocess(self, train, context):
        context.log_metrics(loss=np.nan)


class LogsArray(Conforming):
    def postprocess(self, train, context):
        context.log_metrics(loss=np.ones(3))


class Complete(Conforming):
    """Uses every optional part of the contract."""

    def postprocess(self, train, context):
        if train.events.times is None:
            raise RankerError("This ranker needs timestamps.")
        self._gram = (train.matrix.T @ train.matrix).toarray()
        context.log_metrics(loss=len(context.device))

    def score_histories(self, histories):
        return histories.matrix @ self._gram

    def get_state(self):
        return {"table": self._scores, "gram": self._gram}

    def set_state(self, state):
        self._scores, self._gram = state.get("table"), state["gram"]

    def get_user_state_keys(self):
        return ["table"]


class ReturnsAllTrainingUsers(Complete):
    get_state = get_user_state_keys = None

    def score_histories(self, histories):
        return self._scores


class UsesHistoryRowsAsUsers(Complete):
    get_user_state_keys = None

    def score_histories(self, histories):
        return self._scores[: len(histories.user_ids)]


class DividesByHistoryLength(Complete):
    def score_histories(self, histories):
        with np.errstate(invalid="ignore"):
            return super().score_histories(histories) / histories.matrix.sum(axis=1)[:, None]


class CentersHistoryBatch(Complete):
    def score_histories(self, histories):
        scores = super().score_histories(histories)
        return scores - scores.mean(axis=0)


class OverwritesUsersWithHistories(Complete):
    get_user_state_keys = None

    def score_histories(self, histories):
        self._scores[: len(histories.user_ids)] = scores = super().score_histories(histories)
        return scores


class RoundsState(Complete):
    def get_state(self):
        return {"table": self._scores.round(-2), "gram": self._gram}


class OmitsHistoryState(Complete):
    def get_state(self):
        return {"table": self._scores, "gram": np.zeros_like(self._gram)}

    get_user_state_keys = None


class OmitsStateKey(Complete):
    def get_state(self):
        return {"gram": self._gram}


class UndeclaredUserState(Complete):
    def get_user_state_keys(self):
        return []


class HistoriesNeedUserState(Complete):
    def score_histories(self, histories):
        return super().score_histories(histories) * self._scores.max()


class ReadsNextEvent(SequenceRanker):
    epochs, learning_rate, negatives = 2, 0.05, 16

    def build_module(self, train):
        import torch

        return torch.nn.ParameterDict({"table": torch.randn(len(train.item_ids), 8) / 8})

    def compute_queries(self, items, positions):
        vectors = self.module["table"][items]
        has_next = (positions.roll(-1, 1) > 0)[..., None]
        return vectors + has_next * vectors.roll(-1, 1) / 10

    def compute_item_embeddings(self):
        return self.module["table"]


class UsesFeatures(Ranker):
    """Scores new items and new users from their features."""

    family = "baseline"

    def fit(self, train, context):
        if train.item_features is None:
            raise RankerError("This ranker needs data.item_features.")
        self._items = train.item_features.matrix.toarray()
        self._profiles = self.compute_profiles(train)

    def compute_profiles(self, histories):
        features = histories.user_features
        return histories.matrix @ self._items + (0 if features is None else features.matrix)

    def score(self, users):
        return self._profiles[users] @ self._items.T

    def score_histories(self, histories):
        return self.compute_profiles(histories) @ self._items.T

    def extend_catalogue(self, features):
        extended = copy(self)
        extended._items = np.vstack([self._items, features.toarray()])
        return extended

    def uses_user_features(self):
        return True


class ModifiesFeatures(UsesFeatures):
    def fit(self, train, context):
        super().fit(train, context)
        train.item_features.matrix.data *= 2


class DividesByFeatureNorms(UsesFeatures):
    def fit(self, train, context):
        super().fit(train, context)
        with np.errstate(invalid="ignore"):
            self._items /= self._items.any(axis=1, keepdims=True)


class AssumesUserFeatures(UsesFeatures):
    def fit(self, train, context):
        super().fit(train, context)
        self._names = list(train.user_features.names)


class ExtendsInPlace(UsesFeatures):
    def extend_catalogue(self, features):
        extended = super().extend_catalogue(features)
        self._profiles *= 2
        return extended


class OmitsNewItems(UsesFeatures):
    def extend_catalogue(self, features):
        return copy(self)


class PrependsNewItems(UsesFeatures):
    def extend_catalogue(self, features):
        extended = copy(self)
        extended._items = np.vstack([features.toarray(), self._items])
        return extended


class RescalesNewItems(UsesFeatures):
    def extend_catalogue(self, features):
        return super().extend_catalogue(features / 2)


class IgnoresNewItemFeatures(UsesFeatures):
    def fit(self, train, context):
        super().fit(train, context)
        self._items[train.users_per_item == 0] = 0

    def extend_catalogue(self, features):
        return super().extend_catalogue(features * 0)


class DividesHistoriesByItemCount(UsesFeatures):
    def score_histories(self, histories):
        return super().score_histories(histories) / len(self._items)


class OmitsNewItemState(UsesFeatures):
    _weight = 0

    def fit(self, train, context):
        super().fit(train, context)
        self._weight = 1

    def extend_catalogue(self, features):
        return super().extend_catalogue(features * self._weight)

    def get_state(self):
        return {"_items": self._items, "_profiles": self._profiles}


class UndeclaredUserFeatures(UsesFeatures):
    uses_user_features = None


class IgnoresUserFeatures(UsesFeatures):
    def compute_profiles(self, histories):
        return histories.matrix @ self._items


class UserFeaturesWithoutHistories(Conforming):
    def uses_user_features(self):
        return True


VIOLATIONS = [
    (Transposed, "shape", "a row for each user"),
    (Squeezed, "shape", "shape (120,)"),
    (Raises, "shape", "train.matrix.nonsense()"),
    (LogsArray, "shape", "loss has shape (3,)"),
    (NotANumber, "finite", "User 3 has the score nan for item 5"),
    (Infinite, "finite", "the score inf"),
    (Unseeded, "reproducibility", "context.rng"),
    (CentersBatch, "batches", "no statistics over the batch"),
    (SortsUsers, "batches", "another order"),
    (ModifiesMatrix, "read_only", "train.matrix.data was modified"),
    (ReplacesMatrixData, "read_only", "train.matrix.data was modified"),
    (WritesSameValues, "read_only", "train.matrix.copy()"),
    (SortsEvents, "read_only", "train.events.items was modified"),
    (DividesByCounts, "empty_rows", "clip(min=1)"),
    (OmitsTrailingItems, "empty_rows", "train.matrix.shape[1]"),
    (FalselyDeterministic, "determinism", "Remove `deterministic = True`"),
    (DrawsByThread, "thread_count", "never by context.threads"),
    (SharesBuffer, "thread_safety", "a new array"),
    (ScoresOnlyAfterFit, "intermediate_scores", "inside the context.epochs loop"),
    (CachesStaleScores, "intermediate_scores", "cache nothing"),
    (SearchesInvalidValue, "search_space", "scale = 0"),
    (DerivesInvalidValue, "derived_defaults", "item_count=1000000"),
    (DerivesWithError, "derived_defaults", "no attribute 'users'"),
    (NegatesScores, "accuracy", "Higher scores must mean better"),
    (Unpersonalized, "accuracy", "personalized = False"),
    (AssumesTimestamps, "events", "train.events.times being None"),
    (IgnoresCpuDevice, "device", "describe_device returns 'cuda'"),
    (StaleDeviceScorer, "device", "device_scorer and score give different scores"),
    (ReadsNextEvent, "causality", "a later event or another sequence"),
    (LogsNaN, "logged_metrics", "loss = nan"),
    (ReturnsAllTrainingUsers, "histories", "shape (100, 120) is expected"),
    (UsesHistoryRowsAsUsers, "histories", "unrelated to row n of the training data"),
    (DividesByHistoryLength, "histories", "empty rows"),
    (CentersHistoryBatch, "histories", "another batch"),
    (OverwritesUsersWithHistories, "histories", "changed the results of score"),
    (RoundsState, "state", "restored ranker gives other scores"),
    (OmitsHistoryState, "state", "restored ranker gives other scores"),
    (OmitsStateKey, "state", "'NoneType' object is not subscriptable"),
    (UndeclaredUserState, "user_state", "'table' has an entry for each user"),
    (HistoriesNeedUserState, "user_state", "no attribute 'max'"),
    (ModifiesFeatures, "read_only", "train.item_features.matrix.data was modified"),
    (DividesByFeatureNorms, "empty_rows", "a row of features can be empty"),
    (AssumesUserFeatures, "missing_features", "train.user_features being None"),
    (ExtendsInPlace, "new_items", "changed the fitted ranker"),
    (OmitsNewItems, "new_items", "shape (400, 150) is expected"),
    (PrependsNewItems, "new_items", "changed the scores of the others"),
    (RescalesNewItems, "new_items", "an empty column of train.matrix"),
    (IgnoresNewItemFeatures, "new_items", "among items without events is 0.50"),
    (DividesHistoriesByItemCount, "new_items", "changed the results of score_histories"),
    (OmitsNewItemState, "new_items", "restored ranker gives new items other scores"),
    (UndeclaredUserFeatures, "user_features", "only if uses_user_features returns True"),
    (IgnoresUserFeatures, "user_features", "features and no events is 0.50"),
    (UserFeaturesWithoutHistories, "user_features", "does not implement score_histories"),
]


def get_results(ranker, **params):
    return {result.name: result for result in run_checks(ranker, params)}


@pytest.mark.parametrize(("ranker", "name", "advice"), VIOLATIONS)
def test_violation_fails_exactly_one_check_with_advice(ranker, name, advice):
    if missing := find_missing_default_packages(ranker):
        pytest.skip(f"needs {missing[0]}")
    [failure] = [result for result in run_checks(ranker, {}) if result.status == "failed"]
    assert failure.name == name
    assert advice in failure.reason


def test_every_check_has_a_violation():
    assert {f"check_{name}" for _, name, _ in VIOLATIONS} == {f.__name__ for f in CHECKS}


def test_conforming_rankers_pass():
    class MasksSeenItems(Conforming):
        def postprocess(self, train, context):
            self._scores[train.matrix.nonzero()] = -np.inf

    class DeclaredUnpersonalized(Unpersonalized):
        personalized = False

    for ranker in (Conforming, MasksSeenItems, DeclaredUnpersonalized, Complete):
        assert {result.status for result in run_checks(ranker, {"scale": 3})} == {"passed"}
    optional = {"events", "device", "logged_metrics", "histories", "user_state"}
    assert get_results(Complete).keys() - get_results(Conforming).keys() == optional
    statuses = {name: result.status for name, result in get_results(UsesFeatures).items()}
    assert {"missing_features", "new_items", "user_features"} <= statuses.keys()
    assert set(statuses.values()) == {"passed"}


def test_each_available_device_is_tried_unless_the_ranker_has_its_own(monkeypatch):
    class FailsOnGpu(Conforming):
        def postprocess(self, train, context):
            assert context.device == "cpu"

    class WithDeviceParameter(FailsOnGpu):
        device: str = "cpu"

    monkeypatch.setattr(optional_checks, "_list_devices", lambda: ["cpu", "cuda"])
    assert get_results(FailsOnGpu)["device"].status == "failed"
    assert get_results(WithDeviceParameter)["device"].status == "passed"


class ParametersWithContractNames(Conforming):
    device: int = 0
    get_state: bool = True
    set_state: str = "no"
    score_histories: float = 1.0


class AttributesWithContractNames(Conforming):
    def postprocess(self, train, context):
        self.get_state, self.set_state, self.score_histories = 1, None, [2]


class HelpersWithContractNames(Conforming):
    def get_state(self, user):
        raise AssertionError

    @staticmethod
    def set_state(table, value):
        raise AssertionError

    def score_histories(self, matrix, gram):
        raise AssertionError


@pytest.mark.parametrize(
    "ranker", [ParametersWithContractNames, AttributesWithContractNames, HelpersWithContractNames]
)
def test_unrelated_use_of_optional_names_passes(ranker):
    results = get_results(ranker)
    assert {result.status for result in results.values()} == {"passed"}
    assert "histories" not in results


class HoldsLock(Conforming):
    def postprocess(self, train, context):
        self._lock = Lock()


class ReturnsObjectState(Complete):
    def get_state(self):
        return {"model": self}

    get_user_state_keys = None


class ReportsStatusAsState(Conforming):
    def get_state(self):
        return {"is_fitted": True}


@pytest.mark.parametrize(
    ("ranker", "reason"),
    [
        (HoldsLock, "'_lock' of type lock"),
        (ReturnsObjectState, "'model' of type ReturnsObjectState"),
        (ReportsStatusAsState, "no attribute '_scores'"),
    ],
)
def test_state_that_cannot_be_restored_is_not_applicable(ranker, reason):
    results = get_results(ranker)
    state = results.pop("state")
    assert state.status == "skipped"
    assert state.reason.startswith("Not applicable: ")
    assert reason in state.reason
    assert {result.status for result in results.values()} == {"passed"}


def test_check_raises_an_assertion_error():
    with pytest.raises(AssertionError, match="Higher scores must mean better"):
        check(NegatesScores)
    with pytest.raises(InputError, match="Did you mean 'scale'"):
        check(Conforming, scal=2)


def test_auc_matches_scikit_learn():
    data = ClusteredData.create_default().select_users(slice(20))
    scores = np.random.default_rng(0).integers(3, size=data.relevant.shape) + data.relevant
    expected = [
        roc_auc_score(relevant[~seen], row[~seen])
        for relevant, seen, row in zip(data.relevant, data.seen, scores, strict=True)
    ]
    assert data.compute_auc(scores) == pytest.approx(np.mean(expected))
    data = data.select_users(np.flatnonzero(data.relevant[:, 0])).remove_item_events(120)
    expected = [roc_auc_score(data.relevant[0], row) for row in scores[: len(data.seen)]]
    assert data.compute_new_item_auc(scores[: len(data.seen)]) == pytest.approx(np.mean(expected))


def test_synthetic_data_has_repeated_events():
    data = ClusteredData.create_default()
    train = data.to_interactions()
    counts = np.zeros_like(data.event_counts)
    np.add.at(counts, (train.events.users, train.events.items), 1)
    np.testing.assert_array_equal(counts, data.event_counts)
    np.testing.assert_array_equal(train.times, data.first_times[data.seen])
    assert set(train.weights) == {1, 2, 3}


BUILT_IN_NAMES = [
    name
    for name, plugins in get_installed_plugins(RANKER_GROUP).items()
    # `external` reads another system's scores from a file, and `blend` needs members.
    if name not in ("blend", "external")
    and any(plugin.package == "rankbench" for plugin in plugins)
]


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_built_in_rankers_conform(name):
    if missing := find_missing_default_packages(find_ranker(name)):
        pytest.skip(f"needs {missing[0]}")
    # The default network would take ten times as long.
    small_sasrec = {"factors": 16, "layers": 1, "max_length": 8, "negatives": 16, "epochs": 3}
    check(name, **small_sasrec if name == "sasrec" else {})
