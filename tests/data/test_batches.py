import numpy as np
import pytest
from scipy import sparse

from keras_corel.data.batches import hash_samples

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_large_integers_have_distinct_hashes(dtype):
    limits = np.iinfo(dtype)
    values = [2**24, 2**24 + 1, limits.max - 1, limits.max, limits.min, limits.min + 1]
    assert len(set(hash_samples(np.array(values, dtype)[:, None]))) == len(values)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float64"])
def test_equal_values_have_equal_hashes_in_every_dtype(dtype):
    x = np.array([[1, 2], [0, 0], [2**30, 5]], "float32")
    np.testing.assert_array_equal(hash_samples(x.astype(dtype)), hash_samples(x))


def test_hashes_ignore_trailing_padding_integer_width_and_sparsity():
    x = np.array([[1, 2], [2**31 - 1, 0], [0, 2**24 + 1]], "int32")
    padded = np.pad(x, [(0, 0), (0, 3)]).astype("int64")
    np.testing.assert_array_equal(hash_samples(padded), hash_samples(x))
    np.testing.assert_array_equal(hash_samples(sparse.csr_array(x)), hash_samples(x))
