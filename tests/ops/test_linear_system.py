import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import lapack

from keras_corel.ops.linear_system import LinearSystem, add_outer_products, get_packed_size
from tests.discriminant_helpers import REGULARIZATION, SEEDS, make_features

pytestmark = pytest.mark.one_backend
WIDTHS = st.integers(1, 24)  # The packed format differs between odd and even widths.


def pack_outer_products(vectors, weights):
    packed = np.zeros(get_packed_size(vectors.shape[1]), "float32")
    add_outer_products(packed, vectors, weights)
    return packed


def make_targets(width):
    return np.random.default_rng(0).normal(size=(width, 4)).astype("float32")


def factorize_system(vectors, weights):
    targets = make_targets(vectors.shape[1])
    return LinearSystem.factorize(pack_outer_products(vectors, weights), REGULARIZATION, targets)


def assert_solves(solution, vectors, weights, targets):
    matrix = vectors.T * weights @ vectors + REGULARIZATION * np.eye(vectors.shape[1])
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, targets), atol=2e-4)


@given(SEEDS, WIDTHS, st.sampled_from([1, -1]))
def test_packed_outer_products_match_the_dense_product(seed, width, sign):
    vectors, _, weights = make_features(seed, width=width)
    upper_triangle = lapack.stfttr(width, pack_outer_products(vectors, sign * weights))[0]
    expected = vectors.T * (sign * weights) @ vectors
    np.testing.assert_allclose(np.triu(upper_triangle), np.triu(expected), rtol=1e-5, atol=1e-5)


def test_an_empty_batch_adds_nothing():
    assert not pack_outer_products(np.zeros((0, 3), "float32"), np.zeros(0)).any()


@given(SEEDS, WIDTHS)
def test_factorization_solves_the_regularized_system(seed, width):
    vectors, _, weights = make_features(seed, width=width)
    assert_solves(
        factorize_system(vectors, weights).solution, vectors, weights, make_targets(width)
    )


@given(SEEDS, st.lists(st.integers(1, 20), min_size=1, max_size=4))
def test_updates_of_an_empty_system_match_a_direct_solution(seed, ranks):
    """Ranks above half the width refactorize, and must include the earlier low-rank updates."""
    vectors, _, weights = make_features(seed, sample_count=80)
    system = LinearSystem.factorize(None, REGULARIZATION, make_targets(24))
    end = 0
    for rank in ranks:
        system = system.update(vectors[end : end + rank], weights[end : end + rank])
        end += rank
    assert_solves(system.solution, vectors[:end], weights[:end], make_targets(24))
    assert_solves(system.solve(vectors.T), vectors[:end], weights[:end], vectors.T)


@given(SEEDS, st.integers(1, 30))
def test_negative_weights_subtract_vectors(seed, rank):
    vectors, _, weights = make_features(seed)
    system = factorize_system(vectors, weights).update(vectors[:rank], -weights[:rank])
    assert_solves(system.solution, vectors[rank:], weights[rank:], make_targets(24))


@given(SEEDS, st.integers(1, 30))
def test_update_adds_weighted_vectors_to_their_target_columns(seed, rank):
    vectors, columns, weights = make_features(seed)
    system = factorize_system(vectors[rank:], weights[rank:])
    system = system.update(vectors[:rank], weights[:rank], columns[:rank])
    expected_targets = (
        make_targets(24) + vectors[:rank].T * weights[:rank] @ np.eye(4)[columns[:rank]]
    )
    np.testing.assert_allclose(system.targets, expected_targets, atol=1e-5)
    assert_solves(system.solution, vectors, weights, expected_targets)


@pytest.mark.parametrize("rank", [2, 30])
def test_update_does_not_mutate_the_original_system(rank):
    vectors, columns, weights = make_features(0)
    system = factorize_system(vectors, weights)
    system.update(vectors[:rank], weights[:rank], columns[:rank])
    np.testing.assert_array_equal(system.second_moment, pack_outer_products(vectors, weights))
    np.testing.assert_array_equal(system.targets, make_targets(24))
    assert_solves(system.solution, vectors, weights, make_targets(24))


@pytest.mark.parametrize("rank", [2, 30])
def test_an_indefinite_matrix_raises(rank):
    vectors, _, weights = make_features(0)
    with pytest.raises(np.linalg.LinAlgError):
        factorize_system(vectors, weights).update(vectors[:rank], -3 * weights[:rank])
