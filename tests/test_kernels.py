"""Kernels against models of their stated order, to the bit, on each tier."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh.kernels.batches import gather_targets
from mesh.kernels.counter import _draw
from mesh.kernels.fold import fold, row_sums
from mesh.kernels.jit import fma, inline
from mesh.kernels.matmul import matmul
from mesh.kernels.tier import download
from tests.jobs import noise

SIZES = st.sampled_from([1, 2, 5, 6, 7, 16, 31, 64, 65, 130, 257, 300])


@inline
def chains(a, b):
    out = np.zeros((a.shape[0], a.shape[1], b.shape[2]), np.float32)
    for batch, i, j in np.ndindex(out.shape):
        for k in range(a.shape[2]):
            out[batch, i, j] = fma(a[batch, i, k], b[batch, k, j], out[batch, i, j])
    return out


def by_tree(rows):
    rows = list(rows)
    while len(rows) > 1:
        rows = [sum(rows[i + 1 : i + 2], rows[i]) for i in range(0, len(rows), 2)]
    return rows[0]


def stored(tier, array, transposed):
    return tier.upload(array.swapaxes(1, 2).copy()).transpose() if transposed else tier.upload(array)


def check_product(tier, batches, m, n, k, turn_a, turn_b, biased):
    a, b, bias = noise(1, batches, m, k), noise(2, batches, k, n), noise(3, n)
    out = tier.upload(np.full((batches, m, n), np.nan, np.float32))
    launch = matmul(
        stored(tier, a, turn_a), stored(tier, b, turn_b), out, tier.upload(bias) if biased else None
    )
    tier.bind([launch])()
    assert download(tier, out).tobytes() == (chains(a, b) + bias if biased else chains(a, b)).tobytes()
    np.testing.assert_allclose(download(tier, out), a.astype(float) @ b + bias * biased, atol=1e-6 * k)


@settings(max_examples=80)
@given(st.integers(1, 3), SIZES, SIZES, SIZES, st.booleans(), st.booleans(), st.booleans())
def test_a_product_is_one_fma_chain_an_element(tier, batches, m, n, k, turn_a, turn_b, biased):
    check_product(tier, batches, m, n, k, turn_a, turn_b, biased)


@pytest.mark.parametrize("turn_a", [False, True])
@pytest.mark.parametrize("turn_b", [False, True])
@pytest.mark.parametrize(("m", "n"), [(1543, 1601), (777, 803), (389, 401)])
def test_products_large_enough_for_each_tile(tier, m, n, turn_a, turn_b):
    check_product(tier, 1, m, n, 19, turn_a, turn_b, True)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 8, 33])
def test_shards_fold_by_the_fixed_tree(tier, count):
    parts, out = noise(1, count, 257), tier.zeros((257,))
    tier.bind([fold(tier.upload(parts.copy()), out)])()
    assert download(tier, out).tobytes() == by_tree(parts).tobytes()


@pytest.mark.parametrize("length", [1, 3, 257, 1024, 1025, 5003])
def test_a_row_is_summed_through_1024_slots(tier, length):
    x, out = noise(1, 3, length), tier.zeros((3,))
    tier.bind([row_sums(tier.upload(x), out)])()
    slots = np.zeros((1024, 3), np.float32)
    for j in range(length):
        slots[j % 1024] += x[:, j]
    assert download(tier, out).tobytes() == by_tree(slots).tobytes()


def test_draws_are_splitmix64():
    """The outputs that the algorithm's reference code gives for the seed 1234567."""
    assert _draw(np.uint64(1234567), np.arange(3, dtype=np.uint64)).tolist() == [
        *(6457827717110365317, 3203168211198807973, 9817491932198370423)
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 17, 1000, 4097])
def test_a_shuffle_visits_every_example_once(tier, count):
    data, out, orders = (
        tier.upload(np.arange(count, dtype=np.int32)[:, None]),
        tier.zeros((count, 1), np.int32),
        [],
    )
    for key in (3, 5):
        tier.bind([gather_targets(data, tier.upload(np.array([key, 0, count])), out)])()
        orders.append(download(tier, out)[:, 0])
        assert sorted(orders[-1]) == list(range(count))
    if count >= 1000:
        assert abs(np.corrcoef([*orders, np.arange(count)]) - np.eye(3)).max() < 0.1
