import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankbench as rb
from rankbench.base.data_size import interpolate_geometrically
from rankbench.base.defaults import derive_defaults
from rankbench.base.registry import find_ranker
from rankbench.base.search_space import create_dimension
from rankbench.rankers.pairwise.bpr import BPR

ADAPTIVE_RANKERS = ["bpr", "bpr-dns", "softmax-mf", "bsl-mf", "ials", "ease"]
SPARSE = rb.DataSize(30_000, 40_000, 700_000)
TRAIN = rb.Interactions.from_matrix([[1, 1, 0, 0], [0, 0, 0, 0], [1, 0, 1, 0], [1, 0, 0, 0]])


class Sized(rb.Ranker):
    family = "baseline"
    count: int = rb.param(1, derive=lambda size: size.pair_count)
    rate: float = rb.param(1.0, derive=lambda size: size.density)

    def fit(self, train, context):
        self.fitted_count = self.count

    def score(self, users):
        return np.zeros((len(users), 4))


class Fixed(Sized):
    count = 7


def test_the_size_omits_empty_rows_and_columns():
    assert rb.DataSize.from_interactions(TRAIN) == rb.DataSize(3, 3, 5)


def test_interpolation_is_geometric_between_the_anchors_and_constant_beyond():
    values = [interpolate_geometrically(x, {100: 2, 1: 8}) for x in (0.01, 1, 10, 100, 1e6)]
    assert values == pytest.approx([8, 8, 4, 2, 2])


def test_fit_derives_the_omitted_parameters_and_rounds_them():
    ranker = rb.fit(Sized, TRAIN).ranker
    assert ranker.params == {"count": 5, "rate": 0.56}
    assert ranker.get_state() == {"fitted_count": 5}


def test_a_given_value_is_kept_even_if_it_equals_the_declared_default():
    assert rb.fit(Sized, TRAIN, count=1).ranker.params == {"count": 1, "rate": 0.56}
    instance = Sized(count=1)
    for one in (instance, copy.deepcopy(instance), pickle.loads(pickle.dumps(instance))):
        assert rb.fit(one, TRAIN).ranker.params == {"count": 1, "rate": 0.56}
        assert rb.adapt_defaults(one, TRAIN).params == {"count": 1, "rate": 0.56}
    assert instance.rate == 1


def test_an_assigned_value_and_the_default_of_a_subclass_are_kept():
    instance = Fixed()
    instance.rate = 3.0
    assert rb.fit(instance, TRAIN).ranker.params == {"count": 7, "rate": 3}


def test_derive_needs_a_numeric_default():
    with pytest.raises(TypeError, match="numeric default"):
        rb.param(None, derive=lambda size: 1)


@pytest.mark.parametrize(
    ("params", "kept"),
    [
        ({"regularization": 0.025}, "user_regularization"),
        ({"optimizer": "adam"}, "learning_rate"),
        ({"optimizer": "newton"}, "epochs"),
    ],
)
def test_a_default_that_another_parameter_selects_is_kept(params, kept):
    assert kept in derive_defaults(BPR(), SPARSE)
    assert kept not in derive_defaults(BPR(**params), SPARSE)


@pytest.mark.parametrize("name", ADAPTIVE_RANKERS)
@given(st.integers(1, 10**8), st.integers(1, 10**7), st.floats(0, 1))
def test_any_size_gives_valid_defaults_inside_their_ranges(name, user_count, item_count, exponent):
    lowest, highest = max(user_count, item_count), user_count * item_count
    size = rb.DataSize(user_count, item_count, round(lowest * (highest / lowest) ** exponent))
    ranker = find_ranker(name)()
    parameters, space = ranker.get_declared_parameters(), ranker.search_space()
    derived = derive_defaults(ranker, size)
    assert derived
    assert type(ranker)(**derived).params == ranker.params | derived
    for key in derived.keys() - {"item_bias"}:
        value = derived[key]
        dimension = create_dimension(key, space[key], parameters[key], is_declared=True)
        shifted = dimension.shift_range(getattr(ranker, key), value, parameters[key])
        assert shifted.low <= value <= shifted.high


def test_a_ranker_that_declares_adam_keeps_its_own_learning_rates():
    cls = find_ranker("bsl-mf")
    declared = cls.get_declared_parameters()["learning_rate"]
    for ranker in (cls(), cls(optimizer="adam")):
        assert ranker.learning_rate == declared.default
        assert ranker.search_space()["learning_rate"] == declared.search
    assert BPR(optimizer="adam").search_space()["learning_rate"].high < BPR().learning_rate


class Slotted:
    __slots__ = ("cache",)


class Restorable(BPR):
    def __setstate__(self, state):
        vars(self).update(state)


def test_a_plugin_can_have_slots_or_its_own_pickle_protocol():
    assert rb.adapt_defaults(type("Mixed", (Slotted, Sized), {})(), TRAIN).count == 5
    restored = pickle.loads(pickle.dumps(Restorable(epochs=100)))
    assert rb.adapt_defaults(restored, TRAIN).epochs == 100


@pytest.mark.parametrize("ranker", ["bpr", BPR])
def test_adapt_defaults_needs_an_instance(ranker):
    with pytest.raises(rb.InputError, match="needs an instance"):
        rb.adapt_defaults(ranker, TRAIN)


@pytest.mark.parametrize("name", ["bpr", "bpr-dns", "softmax-mf"])
def test_short_histories_are_ranked_about_as_well_as_by_popularity(name):
    matrix = np.random.default_rng(0).random((1500, 20)) < 0.7 / np.arange(1, 21)
    holdout = rb.split(rb.Interactions.from_matrix(matrix), test=0.2)
    expected, actual = (
        rb.evaluate(rb.fit(ranker, holdout.train), holdout, "auc")["auc"]
        for ranker in ("popularity", name)
    )
    assert actual > 0.95 * expected


def test_a_cosine_model_gets_no_item_bias():
    assert not rb.adapt_defaults(find_ranker("softmax-mf")(cosine=True), TRAIN).item_bias


def test_a_mixin_can_set_the_learning_rate_of_a_ranker_that_uses_adam():
    cls = type("Mixed", (type("Mixin", (), {"learning_rate": 0.01}), BPR), {})
    assert cls().learning_rate == 0.01
    assert cls(optimizer="adam").learning_rate == BPR(optimizer="adam").learning_rate
