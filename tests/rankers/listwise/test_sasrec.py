"""SASRec, compared with Torch's own transformer layers."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import create_sequences

import rankbench as rb
from rankbench.backends.layers import apply_dropout
from rankbench.base.histories import select_histories
from rankbench.base.new_items import bind_new_items, supports_new_items
from rankbench.data.features.features import Features
from rankbench.errors import TooLargeError
from rankbench.rankers.listwise.sasrec import SASRec

torch = pytest.importorskip("torch")

RNG = np.random.default_rng(0)
SEQUENCES = [RNG.integers(30, size=length).tolist() for length in [*range(15)] * 4]
TRAIN = create_sequences(SEQUENCES, 31)
FEATURES = RNG.normal(size=(31, 3)) * (RNG.random((31, 3)) < 0.6)
FEATURE_TRAIN = replace(TRAIN, item_features=Features.from_matrix(FEATURES, TRAIN.item_ids))
MIXING = {"neighbour_weight": 0.8, "feature_weight": 1.5}


def fit_sasrec(train=TRAIN, cls=SASRec, **params):
    ranker = cls(**{"epochs": 1, "factors": 12, "max_length": 10, "learning_rate": 0.05} | params)
    ranker.fit(train, rb.Context())
    return ranker


def encode_with_torch_layers(ranker, items):
    """Return the queries of one unpadded sequence."""
    weights, width, steps = ranker.module, ranker.factors, torch.arange(len(items))
    vectors = weights["embeddings"][items] * width**0.5
    if ranker.position_encoding == "absolute":
        vectors = vectors + weights["positions"][steps]
    for index in range(ranker.layers):
        layer = torch.nn.TransformerEncoderLayer(width, ranker.heads, 2 * width, 0, norm_first=True)
        state = {
            "self_attn.in_proj_weight": weights[f"attention_input_{index}"].T,
            "self_attn.out_proj.weight": weights[f"attention_output_{index}"].T,
            "linear1.weight": weights[f"hidden_input_{index}"].T,
            "linear1.bias": weights[f"hidden_bias_{index}"],
            "linear2.weight": weights[f"hidden_output_{index}"].T,
            "linear2.bias": torch.zeros(width),
        }
        layer.load_state_dict(state, strict=False)
        mask = torch.nn.Transformer.generate_square_subsequent_mask(len(items))
        if ranker.position_encoding == "relative":
            mask = mask + 4 * weights[f"distances_{index}"][:, steps[:, None] - steps]
        vectors = layer(vectors, mask)
    return torch.layer_norm(vectors, [width], weights["output_scale"], weights["output_bias"])


@pytest.mark.parametrize("position_encoding", ["relative", "absolute"])
def test_scores_and_packed_rows_match_torch_layers(position_encoding):
    ranker = fit_sasrec(position_encoding=position_encoding, heads=3)
    scores = ranker.score(np.arange(15))
    assert not scores[0].any()
    for items, actual in zip(SEQUENCES[1:], scores[1:], strict=False):
        query = encode_with_torch_layers(ranker, items[-10:])[-1].detach().numpy()
        np.testing.assert_allclose(actual, ranker.item_factors @ query, atol=1e-5)

    parts = SEQUENCES[3], SEQUENCES[1], SEQUENCES[6]
    items, positions = np.concatenate(parts), np.concatenate([range(len(p)) for p in parts])
    packed = ranker.compute_queries(torch.tensor(items[None]), torch.tensor(positions[None]))
    expected = torch.cat([encode_with_torch_layers(ranker, part) for part in parts])
    torch.testing.assert_close(packed[0], expected)


class Doubled(SASRec):
    def compute_queries(self, items, positions):
        return 2 * super().compute_queries(items, positions)


@pytest.mark.parametrize("cls", [SASRec, Doubled])
def test_a_user_has_the_same_bits_in_any_batch(cls):
    ranker = fit_sasrec(cls=cls, factors=64)
    order = np.random.default_rng(1).permutation(len(SEQUENCES))
    for users in np.split(order, [1, 2, 3, 5, 12]):
        factors = ranker.compute_user_factors(select_histories(TRAIN, users))
        np.testing.assert_array_equal(factors, ranker.user_factors[users])


def test_a_subclass_scores_with_its_own_queries():
    original, doubled = (fit_sasrec(cls=cls, learning_rate=1e-12) for cls in (SASRec, Doubled))
    np.testing.assert_allclose(doubled.user_factors, 2 * original.user_factors, atol=1e-5)


@pytest.mark.parametrize("loss", ["bpr", "binary", "sampled-softmax", "softmax"])
def test_each_loss_learns_a_rule_that_needs_the_order(loss):
    # The last item alone does not give the direction in which a user goes round the cycle.
    walks = np.array(
        [(start + step * np.arange(7)) % 16 for start in range(16) for step in (1, -1)]
    )
    params = {"factors": 32, "dropout": 0, "learning_rate": 0.02, "batch_size": 80, "layers": 1}
    train = create_sequences(walks[:, :-1].tolist(), 16)
    ranker = fit_sasrec(train, loss=loss, epochs=40, negatives=8, exclude_history=False, **params)
    assert (ranker.score(np.arange(32)).argmax(axis=1) == walks[:, -1]).mean() > 0.9


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("bpr", np.log(2)), ("binary", np.log(4)), ("softmax", np.log(31))],
)
def test_loss_of_equal_scores(loss, expected):
    ranker = SASRec(loss=loss, negatives=4, exclude_history=False)
    ranker.initialize(TRAIN, torch.device("cpu"))
    ranker.module["output_scale"].data.zero_()
    batch = next(iter(ranker.create_batches(100)))
    assert ranker.compute_loss(batch).item() == pytest.approx(expected)


def test_the_corrected_sum_over_negatives_estimates_that_over_all_items():
    ranker = SASRec(negatives=4, correction=True, max_length=1, exclude_history=False)
    ranker.initialize(TRAIN, torch.device("cpu"))
    sums = [batch.candidate_weights.sum().item() for batch in ranker.create_batches(2)]
    assert np.mean(sums) == pytest.approx(31, rel=0.1)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_only_muon_gives_the_blocks_an_update_that_is_not_a_sign(optimizer):
    ranker = SASRec(optimizer=optimizer, factors=12, max_length=10, weight_decay=0, epochs=1)
    ranker.initialize(TRAIN, torch.device("cpu"))
    before = {name: weight.detach().clone() for name, weight in ranker.module.items()}
    trainer = ranker.create_trainer(100)
    trainer.take_step(next(trainer.iterate_batches()), 1.0)
    # AdamW's first step moves each weight by the learning rate.
    names = {name for name, old in before.items() if (ranker.module[name] - old).abs().max() < 0.9}
    matrices = {name for name in before if "_input_" in name or "_output_" in name}
    assert names == (matrices if optimizer == "muon" else set())


@pytest.mark.parametrize("sequences", [[[0, 0]], [[0, 1], []], [[0, 1, 0, 1]] * 2])
def test_the_smallest_data_get_finite_scores(sequences):
    ranker = fit_sasrec(create_sequences(sequences, 2), factors=1, heads=3)
    assert np.isfinite(ranker.score(np.arange(len(sequences)))).all()


def count_neighbour_shares(sequences, item_count):
    counts = np.zeros((item_count, item_count))
    for items in sequences:
        for first, second in np.ndindex(len(items), len(items)):
            counts[items[first], items[second]] += {1: 1, 2: 0.7}.get(abs(first - second), 0)
    return counts / counts.sum(axis=1, keepdims=True).clip(min=1e-9)


def test_mixed_embeddings_and_their_gradients_match_dense_products():
    ranker = fit_sasrec(FEATURE_TRAIN, **MIXING)
    tables = ranker.module["embeddings"], ranker.module["features"]
    id_weights = np.diag(np.arange(31) < 30) + 0.8 * count_neighbour_shares(SEQUENCES, 31)
    feature_weights = 1.5 * FEATURES / np.linalg.norm(FEATURES, axis=1, keepdims=True).clip(min=1)
    expected = torch.tensor(np.hstack([id_weights, feature_weights])).float() @ torch.cat(tables)
    np.testing.assert_allclose(ranker.item_factors, expected.detach(), atol=1e-6)
    gradients = (
        torch.autograd.grad(embeddings.sin().sum(), tables)
        for embeddings in (ranker.compute_item_embeddings(), expected)
    )
    torch.testing.assert_close(*gradients)

    query = ranker.compute_queries(torch.tensor([SEQUENCES[5]]), torch.arange(5)[None])[0, -1]
    np.testing.assert_allclose(ranker.user_factors[5], query.detach(), atol=1e-5)


def test_an_item_keeps_its_32_most_frequent_neighbours():
    from rankbench.backends.torch.item_mixing import compute_neighbour_weights

    sequences = [[0, item] for item in [*range(1, 41), 40, 39]]
    events = create_sequences(sequences, 41).events
    expected = count_neighbour_shares(sequences, 41)
    expected[0, 31:39] = 0
    actual = compute_neighbour_weights(events.items, events.users, 41)
    np.testing.assert_allclose(actual.toarray(), expected)


def test_a_new_item_is_scored_like_an_item_without_events():
    ranker = fit_sasrec(FEATURE_TRAIN, **MIXING)
    scores = bind_new_items(ranker, FEATURE_TRAIN.item_features.matrix[[30]]).score(np.arange(15))
    assert scores[:, 30].any()
    np.testing.assert_allclose(scores[:, 31], scores[:, 30], atol=1e-6)
    assert not supports_new_items(SASRec(neighbour_weight=1))


def test_feature_weight_without_features_is_refused():
    with pytest.raises(rb.RankerError, match=r"feature_weight=1 needs data\.item_features"):
        fit_sasrec(feature_weight=1)


def test_a_restored_subclass_keeps_the_mixed_embeddings():
    ranker = fit_sasrec(FEATURE_TRAIN, Doubled, **MIXING)
    restored = Doubled(**ranker.params)
    restored.set_state(ranker.get_state())
    factors = restored.compute_user_factors(select_histories(TRAIN, np.arange(5)))
    np.testing.assert_array_equal(factors, ranker.user_factors[:5])


def test_lookahead_averages_the_next_targets_of_the_same_sequence():
    params = {"loss": "softmax", "dropout": 0, "exclude_history": False, "lookahead_weight": 0.4}
    ranker = fit_sasrec(**params)
    batch = next(iter(ranker.create_batches(60)))
    queries = ranker.compute_queries(batch.items, batch.positions)
    scores = (queries @ ranker.compute_item_embeddings().T).detach().numpy()
    losses = []
    for row, column in np.ndindex(batch.items.shape):
        is_same_user = batch.users[row, column : column + 3] == batch.users[row, column]
        targets = batch.targets[row, column : column + 3][is_same_user].numpy()
        positive = np.average(scores[row, column, targets], weights=0.4 ** np.arange(len(targets)))
        negatives = np.delete(scores[row, column], targets[0])
        losses.append(np.log1p(np.exp(negatives - positive).sum()))
    assert ranker.compute_loss(batch).item() == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("params", [{}, MIXING])
def test_histories_are_scored_with_the_same_bits_without_torch(params):
    ranker = fit_sasrec(FEATURE_TRAIN, **params)
    script = """if True:
        import pickle, sys
        sys.modules["torch"] = None
        ranker, state, histories, expected = pickle.load(sys.stdin.buffer)
        ranker.set_state(state)
        assert (ranker.compute_user_factors(histories) == expected).all()"""
    case = SASRec(**ranker.params), ranker.get_state(), TRAIN, ranker.user_factors
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(case), check=True)


@pytest.mark.parametrize("parameter", ["factors", "heads", "expansion"])
def test_a_network_that_does_not_fit_in_memory_is_refused(parameter):
    with pytest.raises(TooLargeError, match="Reduce factors"):
        fit_sasrec(**{parameter: 10**12})


def test_divergence_names_the_learning_rate():
    with pytest.raises(rb.RankerError, match=r"diverged in epoch 1\b.*learning_rate"):
        fit_sasrec(learning_rate=1e30)


@pytest.mark.parametrize("probability", [0.1, 0.75])
def test_dropout_has_the_given_rate_and_keeps_the_mean(probability):
    torch.manual_seed(0)
    values = apply_dropout(torch.ones(40_001, 4), probability)
    np.testing.assert_allclose((values == 0).float().mean(0), probability, atol=0.01)
    np.testing.assert_allclose(values.unique(), [0, 1 / (1 - probability)], rtol=1e-4)
