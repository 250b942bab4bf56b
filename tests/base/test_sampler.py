import numpy as np
import pytest
from helpers import create_interactions
from installing import install_plugin
from scipy.stats import kstest

import rankbench
from rankbench import Context, InputError, RankerError, Sampler, param
from rankbench.base.entry_points import get_installed_plugins
from rankbench.base.registry import find_ranker
from rankbench.base.sampler import HardestSampler

TRAIN = create_interactions(np.random.default_rng(0).random((100, 600)) < 0.05)
PLUGIN = """
from rankbench import Sampler, param
from helper import OFFSET

class Mine(Sampler):
    pool: int = param(4, low=2, high=8)
    power: float = param(0.5, low=0.1, high=1.0)

    def compute_item_weights(self, train):
        return (train.users_per_item + OFFSET) ** self.power

    def select_negatives(self, positive_scores, candidate_scores, rng):
        return (candidate_scores + rng.gumbel(size=candidate_scores.shape)).argmax(axis=1)
"""


class PythonHardest(Sampler):
    pool: int = param(4, low=3, high=9)
    noise: float = param(0.0, low=0.0, high=1.0)

    def select_negatives(self, positive_scores, candidate_scores, rng):
        return (candidate_scores + rng.normal(0, self.noise, candidate_scores.shape)).argmax(axis=1)


def create_sampler(**members):
    return type("Plugin", (Sampler,), {"pool": 2} | members)


def fit_ranker(name, threads=1, **params):
    ranker = find_ranker(name)(epochs=2, **params)
    ranker.fit(TRAIN, Context(threads=threads))
    return ranker


@pytest.mark.parametrize("name", ["bpr", "logistic-mf", "softmax-mf", "listmle", "lambdarank"])
def test_a_selection_in_python_gives_the_bits_of_the_compiled_one(name):
    actual = fit_ranker(name, sampler=PythonHardest)
    expected = fit_ranker(name, sampler="hardest", pool=4)
    np.testing.assert_array_equal(actual.item_factors, expected.item_factors)
    np.testing.assert_array_equal(*(one.compute_user_factors(TRAIN) for one in (actual, expected)))
    assert not np.array_equal(actual.item_factors, fit_ranker(name).item_factors)


def test_a_random_selection_does_not_depend_on_the_thread_count():
    first, second = (fit_ranker("bpr", n, sampler=PythonHardest, noise=0.5) for n in (1, 3))
    np.testing.assert_array_equal(first.item_factors, second.item_factors)


def test_each_selection_gets_its_own_random_stream_and_arrays():
    draws, arrays = [], []

    def select_negatives(_, positive_scores, candidate_scores, rng):
        draws.append(rng.random())
        arrays.extend((scores, scores.copy()) for scores in (positive_scores, candidate_scores))
        return np.zeros(len(positive_scores), int)

    fit_ranker("bpr", negatives=20, sampler=create_sampler(select_negatives=select_negatives))
    assert len(set(draws)) == len(draws) > 200
    assert kstest(draws, "uniform").pvalue > 0.001
    assert all(np.array_equal(*pair) for pair in arrays)


@pytest.mark.parametrize(
    ("name", "params"),
    [("warp", {}), ("bpr", {"backend": "torch"}), ("bpr", {"optimizer": "newton"}), ("bsl-mf", {})],
)
def test_an_item_of_weight_zero_is_never_a_negative(name, params):
    train = create_interactions(np.pad(TRAIN.matrix.toarray(), ((0, 0), (0, 2))))
    sampler = create_sampler(compute_item_weights=lambda *_: [1] * 601 + [0])
    ranker = find_ranker(name)(epochs=3, sampler=sampler, **params)
    ranker.initialize_factors(train, Context())
    initial = ranker.item_factors.copy()
    ranker.fit(train, Context())
    assert (np.abs(ranker.item_factors - initial).max(axis=1)[-2:] > 1e-6).tolist() == [True, False]


def test_the_parameters_of_a_sampler_are_those_of_its_ranker():
    ranker = find_ranker("bpr")(sampler=PythonHardest, noise=0.25)
    assert (ranker.params["pool"], ranker.params["noise"]) == (4, 0.25)
    space = ranker.search_space()
    assert (space["pool"].high, space["noise"].high, "exponent" in space) == (9, 1, False)
    assert "pool" in find_ranker("listmle")(sampler="hardest").search_space()
    assert find_ranker("bpr-dns")().search_space()["pool"].high == 16
    with pytest.raises(InputError, match="Unknown parameter 'noise'"):
        find_ranker("bpr")(noise=0.25)


class Colliding(Sampler):
    temperature: float = 1.0


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("bpr", {"sampler": "hardst"}, "Unknown sampler 'hardst'.*hardest"),
        ("bpr", {"sampler": 3}, "sampler should be"),
        ("bpr", {"sampler": dict}, "dict is not a sampler"),
        ("bpr", {"sampler": create_sampler(pool=0)}, "pool must be a positive integer"),
        ("listmle", {"sampler": PythonHardest, "pool": 60_000}, "at most 65,536"),
        ("softmax-mf", {"sampler": Colliding}, "temperature is a parameter of both"),
        ("softmax-mf", {"sampler": "popularity", "full": True}, "has no sampler"),
        ("warp", {"sampler": HardestSampler}, "can only weight the items"),
        ("bsl-mf", {"sampler": PythonHardest}, "can only weight the items"),
    ],
)
def test_an_unusable_sampler_is_rejected_at_construction(name, params, message):
    with pytest.raises(InputError, match=message):
        find_ranker(name)(**params)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("method", "function", "error", "message"),
    [
        ("compute_item_weights", lambda *_: np.ones(3), RankerError, r"shape \(600,\)"),
        ("compute_item_weights", lambda *_: np.full(600, np.inf), RankerError, "finite"),
        ("compute_item_weights", lambda *_: np.zeros(600), RankerError, "not all 0"),
        ("select_negatives", lambda _, x, y, rng: y.max(axis=1), RankerError, "integers of shape"),
        ("select_negatives", lambda _, x, y, rng: np.full(len(x), 2), RankerError, "from 0 to 1"),
        ("select_negatives", lambda *_: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_an_invalid_result_fails_the_fit(backend, method, function, error, message):
    with pytest.raises(error, match=message):
        fit_ranker("bpr", threads=2, backend=backend, sampler=create_sampler(**{method: function}))


@pytest.fixture
def plugin_directory(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "helper.py").write_text("OFFSET = 1")
    return tmp_path


def test_a_saved_model_needs_trust_to_import_its_sampler(plugin_directory, monkeypatch):
    monkeypatch.chdir(plugin_directory)
    model = rankbench.fit("bpr", TRAIN, epochs=2, sampler="mine.py:Mine", power=0.8)
    model.save("model")
    monkeypatch.chdir("/")
    with pytest.raises(InputError, match=r"mine\.py.*--trust"):
        rankbench.load_model(plugin_directory / "model")
    loaded = rankbench.load_model(plugin_directory / "model", trust=True)
    expected = model.ranker.score_histories(TRAIN)
    np.testing.assert_array_equal(loaded.ranker.score_histories(TRAIN), expected)


def test_a_class_without_a_file_reference_cannot_be_saved(tmp_path):
    with pytest.raises(InputError, match=r"file\.py:Class"):
        rankbench.fit("bpr", TRAIN, epochs=1, sampler=PythonHardest).save(tmp_path / "model")


@pytest.mark.filterwarnings("error:.*not cached", "ignore:.*held other results")
def test_a_run_tunes_a_sampler_file_and_follows_its_edits(plugin_directory):
    spec, out = plugin_directory / "spec.yaml", plugin_directory / "out"
    spec.write_text("""
data: {dataset: synthetic, synthetic: {users: 60, items: 50}}
tune: {trials: 2}
runs: 1
rankers: [{ranker: bpr, params: {sampler: "mine.py:Mine", epochs: 2, factors: 64}}]
""")

    def run_trials():
        trials = rankbench.run(spec, out=out).rankers[0].trials
        assert [trial.params["sampler"] for trial in trials] == ["mine.py:Mine"] * 2
        assert len({trial.params["power"] for trial in trials}) == 2
        return [trial.value for trial in trials]

    values = run_trials()
    with pytest.raises(InputError, match=r"mine\.py.*--trust"):
        rankbench.refit(out)
    assert rankbench.refit(out, trust=True).ranker.sampler.endswith("mine.py:Mine")
    (plugin_directory / "helper.py").write_text("OFFSET = 1000")
    assert run_trials() != values


def test_an_installed_sampler_is_found_by_name(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(get_installed_plugins.cache_clear)
    source = "from rankbench import Sampler\nclass Thing(Sampler):\n    power: float = 2.0"
    install_plugin(tmp_path, "pack", "thing", source, group="rankbench.samplers")
    for name in ("thing", "pack/thing"):
        assert find_ranker("warp")(sampler=name).params["power"] == 2
