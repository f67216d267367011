"""Kernels against models of their stated order, to the bit, on each backend."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import njit

from mesh.kernels import DeviceError
from mesh.kernels.basic.batches import gather
from mesh.kernels.basic.elementwise import add
from mesh.kernels.basic.reductions import Reduce, reduce
from mesh.kernels.basic.tree_reduce import tree_reduce
from mesh.kernels.common.counter import _draw, draw_once, shuffled_range
from mesh.kernels.common.tilings import TILES, Tiling
from mesh.kernels.common.trigonometry import sin_pi
from mesh.kernels.core.backend import download
from mesh.kernels.core.jit import fma
from mesh.kernels.cpu.backend import CpuBackend
from mesh.kernels.linalg import matmul as products
from mesh.kernels.linalg.matmul import matmul, matmul_in_pieces, piece_length
from mesh.kernels.nn.activations import Curve, activate
from tests.support.jobs import noise

SIZES = st.sampled_from([1, 2, 5, 6, 7, 16, 31, 64, 65, 130, 257, 300])


@njit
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


def stored(backend, array, transposed):
    return backend.upload(array.swapaxes(1, 2).copy()).transpose() if transposed else backend.upload(array)


def check_product(backend, batches, m, n, k, turn_a, turn_b, biased):
    a, b, bias = noise(1, batches, m, k), noise(2, batches, k, n), noise(3, n)
    out = backend.upload(np.full((batches, m, n), np.nan, np.float32))
    launch = matmul(
        stored(backend, a, turn_a), stored(backend, b, turn_b), out, backend.upload(bias) if biased else None
    )
    backend.bind([launch])()
    assert download(backend, out).tobytes() == (chains(a, b) + bias if biased else chains(a, b)).tobytes()
    np.testing.assert_allclose(download(backend, out), a.astype(float) @ b + bias * biased, atol=1e-6 * k)


@settings(max_examples=80)
@given(st.integers(1, 3), SIZES, SIZES, SIZES, st.booleans(), st.booleans(), st.booleans())
def test_a_product_is_one_fma_chain_an_element(backend, batches, m, n, k, turn_a, turn_b, biased):
    check_product(backend, batches, m, n, k, turn_a, turn_b, biased)


@pytest.mark.parametrize("turn_a", [False, True])
@pytest.mark.parametrize("turn_b", [False, True])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_tile_gives_the_same_chains(backend, tile, turn_a, turn_b, monkeypatch):
    monkeypatch.setattr(products, "choose_tiling", lambda *given: Tiling(*tile, *given[-3:]))
    check_product(backend, 2, 261, 267, 131, turn_a, turn_b, True)
    check_product(backend, 2, 260, 268, 132, turn_a, turn_b, True)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("shape", [(1, 7, 1543, 1100), (1, 20, 384, 9), (2, 131, 33, 515)])
def test_blocks_and_threads_keep_the_chains(threads, shape):
    check_product(CpuBackend(threads), *shape, False, True, True)


def test_a_long_sum_has_a_chain_for_each_piece(backend):
    a, b, out = noise(1, 2, 5, 1001), noise(2, 2, 1001, 7), backend.zeros((2, 3, 5, 7))
    backend.bind([matmul_in_pieces(backend.upload(a), backend.upload(b), out)])()
    pieces = [slice(start, start + 336) for start in (0, 336, 672)]
    assert piece_length(1001, 3) == 336
    assert (
        download(backend, out).tobytes()
        == np.stack([chains(a[..., p], b[:, p]) for p in pieces], 1).tobytes()
    )


@pytest.mark.parametrize("outer", [1, 2, 3, 4, 7, 33])
@pytest.mark.parametrize("inner", [1, 2, 3, 13, 256])
def test_pieces_and_shards_reduce_by_the_fixed_tree(backend, outer, inner):
    parts = noise(1, 2, outer, inner, 1031 if inner < 4 else 9)
    out = backend.zeros((2, parts.shape[3]))
    backend.bind([tree_reduce(backend.upload(parts), out)])()
    assert download(backend, out).tobytes() == by_tree(by_tree(parts.transpose(2, 1, 0, 3))).tobytes()


@pytest.mark.parametrize("length", [1, 3, 257, 1024, 1025, 5003])
def test_a_row_is_summed_through_1024_slots(backend, length):
    x, out = noise(1, 3, length), backend.zeros((3,))
    backend.bind([reduce(Reduce.SUM, backend.upload(x), length, out)])()
    slots = np.zeros((1024, 3), np.float32)
    for j in range(length):
        slots[j % 1024] += x[:, j]
    assert download(backend, out).tobytes() == by_tree(slots).tobytes()


@pytest.mark.parametrize("count", [1, 2, 4, 5, 16, 17, 1031])
def test_the_host_shuffles_as_the_kernels_do(backend, count):
    out, cursor = backend.zeros((count, 1), np.int32), backend.upload(np.array([77, 0, count, 0]))
    backend.bind([gather(backend.upload(np.arange(count)[:, None]), cursor, out)])()
    assert (
        download(backend, out)[count // 2 :, 0].tolist()
        == shuffled_range(77, count // 2, count, count).tolist()
    )


def test_draws_are_splitmix64():
    """The outputs that the algorithm's reference code gives for the seed 1234567."""
    assert _draw(np.uint64(1234567), np.arange(3, dtype=np.uint64)).tolist() == [
        *(6457827717110365317, 3203168211198807973, 9817491932198370423)
    ]
    assert draw_once(1234567, 2) == 9817491932198370423


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 17, 1000, 4097])
def test_a_shuffle_visits_every_example_once(backend, count):
    data, out = backend.upload(np.arange(count, dtype=np.int32)[:, None]), backend.zeros((count, 1), np.int32)
    orders = []
    for key in (3, 5):
        backend.bind([gather(data, backend.upload(np.array([key, 0, count, 0])), out)])()
        orders.append(download(backend, out)[:, 0])
        assert sorted(orders[-1]) == list(range(count))
    if count >= 1000:
        assert abs(np.corrcoef([*orders, np.arange(count)]) - np.eye(3)).max() < 0.1


#: The stated errors, in units in the last place. MESH_TEST_STRIDE=1 tries every float32.
ULPS = {Curve.EXP: (np.exp, 1.0), Curve.LOG: (np.log, 1.0), Curve.TANH: (np.tanh, 1.5)}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("curve", ULPS, ids=lambda curve: curve.name)
def test_elementary_functions_keep_their_stated_error(backend, cpu, curve):
    (exact, limit), stride, worst = ULPS[curve], int(os.environ.get("MESH_TEST_STRIDE", 1021)), 0.0
    special = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3.4028235e38, 88.72284], np.float32)
    for start in range(0, 2**32, stride << 22):
        x = np.arange(start, min(start + (stride << 22), 2**32), stride).astype(np.uint32).view(np.float32)
        x, results = np.concatenate([x, special]), []
        for device in dict.fromkeys([cpu, backend]):
            out = device.zeros(x.shape)
            device.bind([activate(curve, device.upload(x), out, x.size, 0.0)])()
            results.append(download(device, out))
        with np.errstate(all="ignore"):
            wanted = exact(x.astype(float))
            rounded, ours = wanted.astype(np.float32), results[-1]
            errors = np.abs(ours - wanted) / np.spacing(np.minimum(np.abs(rounded), np.float32(3e38)))
        finite, known = np.isfinite(rounded), ~np.isnan(rounded)
        np.testing.assert_array_equal(ours[~finite], rounded[~finite])
        assert ours[known].tobytes() == results[0][known].tobytes()
        assert (np.signbit(ours) == np.signbit(rounded))[known].all() and np.isfinite(ours[finite]).all()
        worst = max(worst, errors[finite].max())
    print(f"{curve.name}: {worst:.3f} ulps")
    assert worst <= limit


def test_the_sine_of_tables_and_schedules():
    assert max(abs(sin_pi(x) - np.sin(np.pi * x)) for x in np.linspace(-4, 4, 1001).tolist()) < 3e-15


@pytest.mark.parametrize("can_pin", [True, False])
def test_staging_memory_is_never_lent_twice_and_passes_through_a_host_buffer(backend, can_pin, monkeypatch):
    def refuse(*_):
        raise DeviceError("no pinned memory")

    buffer, held = backend.host_buffer(1000), []
    out = backend.zeros((1000,))
    if not can_pin:
        monkeypatch.setattr(backend, "mailbox", refuse)
        monkeypatch.setattr(backend, "_pinned", {}, raising=False)
    for number in range(12):
        gradients = np.frombuffer(backend.staging(4000), np.float32)
        gradients[:] = number
        buffer.read_from(gradients)
        backend.bind([add(buffer.tensor, buffer.tensor, out)])()
        assert (download(backend, out) == 2 * number).all()
        held += [gradients[5:]] * (number % 2)
    assert [set(gradients.tolist()) for gradients in held] == [{number} for number in range(1, 12, 2)]


def test_a_bound_call_writes_for_whichever_array_its_host_buffer_was_last_given(backend):
    buffer, x = backend.host_buffer(1000), noise(1, 1000)
    run = backend.bind([add(*[backend.upload(x)] * 2, buffer.tensor)])
    for out in np.zeros((2, 1000), np.float32):
        buffer.write_to(out)
        run()
        buffer.flush(out, 257, 1000)
        assert out[257:].tobytes() == (x + x)[257:].tobytes()
        buffer.flush(out, 0, 257)
        assert out.tobytes() == (x + x).tobytes()
