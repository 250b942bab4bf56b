import numpy as np
import pytest
from helpers import create_interactions
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.linalg import block_diag
from scipy.sparse import eye_array

from rankbench import Context, Interactions
from rankbench.backends.numba import decomposition
from rankbench.errors import TooLargeError
from rankbench.rankers.baselines.gf_cf import GFCF
from rankbench.rankers.baselines.pure_svd import PureSVD


def create_low_rank_table(users, items):
    rng = np.random.default_rng(0)
    affinity = rng.standard_normal((users, 6)) @ rng.standard_normal((6, items))
    table = (affinity + rng.standard_normal((users, items)) > 3).astype(float)
    table[0], table[:, 0] = 0, 0
    return table


def compute_scores(ranker, table):
    ranker.fit(create_interactions(table), Context())
    return ranker.score(np.arange(len(table)))


def compute_projection(matrix, rank):
    vectors = np.linalg.svd(matrix)[2][:rank]
    return vectors.T @ vectors


@pytest.mark.parametrize("shape", [(200, 120), (120, 200), (20, 15)])
@pytest.mark.parametrize("factors", [1, 10])
def test_pure_svd_matches_lapack(shape, factors):
    x = create_low_rank_table(*shape)
    assert np.allclose(
        compute_scores(PureSVD(factors=factors), x), x @ compute_projection(x, factors), atol=5e-3
    )


@given(arrays(bool, st.tuples(st.integers(1, 9), st.integers(1, 9))).filter(np.any))
def test_more_factors_than_the_rank_reconstruct_the_matrix(table):
    table = np.tile(table, (9, 9))
    assert np.allclose(compute_scores(PureSVD(factors=10), table), table, atol=5e-3)


def test_repeated_singular_value_is_found_with_its_multiplicity():
    x = block_diag(*[np.ones((5, 4))] * 12, np.eye(60))
    expected = block_diag(*[np.ones((5, 4))] * 12, np.zeros((60, 60)))
    assert np.allclose(compute_scores(PureSVD(factors=12), x), expected, atol=5e-3)


def normalize_graph(x):
    degree = x.sum(axis=0).clip(min=1)
    return x / np.sqrt(np.outer(x.sum(axis=1).clip(min=1), degree)), degree


@pytest.mark.parametrize("tabulate", [False, True])
@pytest.mark.parametrize("alpha", [0, 0.3])
def test_gf_cf_matches_dense_numpy(alpha, tabulate):
    x = create_low_rank_table(150, 100)
    r, degree = normalize_graph(x)
    expected = x @ r.T @ r + alpha * (x / degree**0.5) @ compute_projection(r, 7) * degree**0.5
    ranker = GFCF(factors=7, alpha=alpha, tabulate=tabulate)
    assert np.allclose(compute_scores(ranker, x), expected, atol=2e-3)


@pytest.mark.parametrize("tabulate", [False, True])
@pytest.mark.parametrize(("order", "phi"), [(1, 1), (8, 1.5), (5, 6)])
def test_chebycf_applies_the_interpolated_plateau_to_each_eigenvalue(order, phi, tabulate):
    x = create_low_rank_table(150, 100)
    r, degree = normalize_graph(x)
    eigenvalues, eigenvectors = np.linalg.eigh(
        np.eye(100) - 2 * r.T @ r
    )  # the Laplacian on [−1, 1]
    nodes = np.cos((np.arange(order + 1) + 0.5) * np.pi / (order + 1))
    plateau = np.where(nodes < 0, 1, -1) * np.abs(nodes) ** phi / 2 + 0.5
    gain = np.polyval(np.polyfit(nodes, plateau, order), eigenvalues)
    filter_matrix = eigenvectors * gain @ eigenvectors.T + 0.2 * compute_projection(r, 7)
    params = {"order": order, "phi": phi, "factors": 7, "alpha": 0.2, "beta": 0.4}
    ranker = GFCF(filter="chebyshev", tabulate=tabulate, **params)
    assert np.allclose(
        compute_scores(ranker, x), (x / degree**0.4) @ filter_matrix * degree**0.4, atol=2e-3
    )


def test_filter_matrix_over_the_memory_limit_is_refused(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 3e4}))
    with pytest.raises(TooLargeError, match="tabulate: false"):
        compute_scores(GFCF(alpha=0), create_low_rank_table(301, 100))
    assert compute_scores(GFCF(alpha=0, tabulate=False), create_low_rank_table(301, 100)).any()
    assert compute_scores(GFCF(alpha=0), create_low_rank_table(300, 100)).any()


def test_large_catalogue_is_not_tabulated_by_default(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 1e9}))
    matrix = eye_array(200_000, 40_000, dtype=np.float32, format="csr")
    ranker = GFCF(alpha=0)
    ranker.fit(Interactions.from_matrix(matrix), Context())
    assert ranker.score(np.array([7])).argmax() == 7


def test_phi_is_searched_only_for_the_chebyshev_filter():
    assert "phi" not in GFCF().search_space()
    assert "phi" in GFCF(filter="chebyshev").search_space()


@pytest.mark.parametrize("tabulate", [False, True])
@pytest.mark.parametrize("filter", ["linear", "chebyshev"])
def test_scores_do_not_depend_on_the_gram_block_size(filter, tabulate, monkeypatch):
    table, params = (
        create_low_rank_table(300, 70),
        {"filter": filter, "tabulate": tabulate, "factors": 8},
    )
    expected = compute_scores(GFCF(**params), table)
    monkeypatch.setattr(decomposition, "_GRAM_BLOCK_ROWS", 41)
    np.testing.assert_array_equal(compute_scores(GFCF(**params), table), expected)


@pytest.mark.parametrize(
    "ranker", [PureSVD(factors=6), GFCF(factors=6), GFCF(factors=6, filter="chebyshev")]
)
def test_scores_across_connected_components_are_exactly_zero(ranker):
    blocks = [
        create_low_rank_table(150, 100),
        np.ones((1, 3)),
        np.ones((9, 8)),
        np.array([[1, 1], [0, 1]]),
    ]
    rows, columns = (np.random.default_rng(0).permutation(size) for size in (162, 113))
    table = block_diag(*blocks)[rows][:, columns]
    same_component = block_diag(*map(np.ones_like, blocks))[rows][:, columns] > 0
    assert not compute_scores(ranker, table)[~same_component].any()


def test_pure_svd_of_several_components_matches_lapack():
    x = block_diag(
        create_low_rank_table(60, 40),
        np.ones((1, 3)),
        create_low_rank_table(50, 70),
        np.ones((9, 8)),
    )
    assert np.allclose(
        compute_scores(PureSVD(factors=10), x), x @ compute_projection(x, 10), atol=5e-3
    )
