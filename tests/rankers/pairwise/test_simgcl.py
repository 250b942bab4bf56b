import inspect

import numpy as np
import pytest
from helpers import create_interactions

from rankbench.rankers.pairwise import simgcl

torch = pytest.importorskip("torch")

PAIRS = (np.random.default_rng(0).random((9, 7)) < 0.4).astype(float)
PAIRS[0], PAIRS[:, 0] = 0, 0


def create_ranker(**params):
    ranker = simgcl.SimGCL(factors=4, **params)
    ranker.initialize(create_interactions(PAIRS), torch.device("cpu"))
    torch.nn.init.normal_(ranker.module.weight)
    return ranker


@pytest.mark.parametrize("layers", [1, 3])
def test_loss_and_gradient_match_autograd_through_the_formulas_of_the_paper(layers):
    torch.manual_seed(0)
    ranker = create_ranker(
        layers=layers, noise=0.3, temperature=0.4, contrast=0.5, regularization=0.2
    )
    (batch,) = ranker.create_batches(100)
    torch.manual_seed(1)
    loss = ranker.compute_loss(batch)
    loss.backward()

    adjacency = np.block([[np.zeros((9, 9)), PAIRS], [PAIRS.T, np.zeros((7, 7))]])
    degrees = adjacency.sum(axis=1).clip(min=1)
    normalized = torch.tensor(adjacency / np.sqrt(np.outer(degrees, degrees)), dtype=torch.float32)
    initial, functional = ranker.module.weight.detach().requires_grad_(), torch.nn.functional

    def propagate_layers(noise):
        outputs = [initial]
        for _ in range(layers):
            output = normalized @ outputs[-1]
            outputs.append(output + noise * output.sign() * functional.normalize(torch.rand(16, 4)))
        return torch.stack(outputs[1:]).mean(dim=0)

    torch.manual_seed(1)
    first, second, final = propagate_layers(0.3), propagate_layers(0.3), propagate_layers(0)
    u, i, j = batch.users, batch.positives + 9, batch.negatives[:, 0] + 9
    penalty = sum(initial[rows].square().sum(dim=1) for rows in (u, i, j)) / 2
    expected = (
        0.2 * penalty - functional.logsigmoid((final[u] * (final[i] - final[j])).sum(1))
    ).mean()
    for rows in (u.unique(), i.unique()):
        cosines = functional.cosine_similarity(first[rows, None], second[None, rows], dim=2)
        expected += 0.5 * functional.cross_entropy(cosines / 0.4, torch.arange(len(rows)))
    expected.backward()

    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(ranker.module.weight.grad, initial.grad, atol=1e-5)
    ranker.update_arrays()
    scores = (final[:9] @ final[9:].T).detach()
    np.testing.assert_allclose(ranker.score(np.arange(9)), scores, atol=1e-5)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_fold_in_of_a_training_history_gives_the_trained_factors(layers):
    ranker = create_ranker(layers=layers)
    ranker.update_arrays()
    actual = ranker.compute_user_factors(ranker.train)
    np.testing.assert_allclose(actual, ranker.user_factors, atol=1e-6)


def test_source_has_at_most_40_lines():
    assert len(inspect.getsource(simgcl).splitlines()) <= 40
