"""fixed16's kernels have the bits of its written definition, on the CPU and on each of a GPU's paths."""

import functools
import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from mesh.kernels.common.counter import U, _draw
from mesh.kernels.core.backend import download
from mesh.kernels.devices import open_backend
from mesh.kernels.fixed16.attention import Attending, Sweep, attend, statistics_size
from mesh.kernels.fixed16.bricks import brick_words, joined, quantize, quantize_windows, window_shape
from mesh.kernels.fixed16.multiply import multiply, multiply_in_pieces
from mesh.kernels.fixed16.tokens import pitch_for, quantize_tokens, token_words
from mesh.kernels.linalg.convolution import Window
from tests.support import fixed16
from tests.support.emulator import EmulatedBackend
from tests.support.jobs import noise

PATHS = [
    "cpu 1",
    "cpu 3",
    *(pytest.param(f"cuda {generation}", marks=pytest.mark.gpu) for generation in (75, 80, 90)),
    *(pytest.param(f"emulated {generation}", marks=pytest.mark.slow) for generation in (80, 90)),
]


@functools.cache
def open_path(kind, number):
    if kind == "emulated":
        return EmulatedBackend(number)
    return open_backend(kind, number if kind == "cpu" else 1)


@pytest.fixture(params=PATHS)
def backend(request, monkeypatch):
    """The number is the threads, or the newest generation of tensor cores."""
    kind, number = request.param.split()
    if kind == "cuda":
        monkeypatch.setattr("mesh.kernels.cuda.nvrtc.newest_generation", int(number))
    return open_path(kind, int(number))


def assert_same(ours, wanted):
    """But for the bits inside a NaN."""
    assert ours.shape == wanted.shape and wanted.dtype == np.float32
    differs = (ours.view(np.uint32) != wanted.view(np.uint32)) & ~(np.isnan(ours) & np.isnan(wanted))
    assert not differs.any(), (differs.sum(), np.argwhere(differs)[0], ours[differs][0], wanted[differs][0])


def soiled(backend, *shape, dtype=np.float32):
    return backend.upload(np.full(shape, 12345, dtype))


def bricks(backend, x):
    backend.bind([quantize(x, out := soiled(backend, brick_words(*x.shape), dtype=np.int32))])()
    return out


def product(backend, a, b, bias=None, turned=(False, False), **finish):
    factors = [
        backend.upload(x.swapaxes(-1, -2).copy()).transpose() if turn else backend.upload(x)
        for x, turn in zip((a, b), turned, strict=True)
    ]
    out, shift = soiled(backend, *a.shape[:-1], b.shape[-2]), None if bias is None else backend.upload(bias)
    launch = multiply(*(bricks(backend, x) for x in factors), a.shape[-1], out, shift)
    backend.bind([launch.amend(**finish)])()
    return download(backend, out)


@pytest.mark.parametrize(
    ("stack", "m", "n", "k"),
    [
        ((), 1, 1, 1),
        ((), 3, 65, 129),
        ((2, 3), 67, 10, 31),
        ((), 130, 257, 700),
        ((), 1100, 200, 128),
        ((), 9, 1700, 140),
    ],
)
def test_a_product_has_the_bits_of_its_definition(backend, stack, m, n, k):
    a, b, bias = noise(1, *stack, m, k), noise(2, *stack, n, k, bound=30), noise(3, n)
    wanted = fixed16.product(a, b)
    assert_same(product(backend, a, b), wanted)
    assert_same(product(backend, a, b, bias, turned=(True, True)), wanted + bias)
    assert_same(product(backend, b, a).swapaxes(-1, -2), wanted)
    exact = np.float64(a) @ np.float64(b).swapaxes(-1, -2)
    assert np.linalg.norm(wanted - exact) < 6e-5 * np.linalg.norm(exact)


def test_a_product_rectifies_gates_resumes_and_is_cut_into_pieces(backend):
    a, b, gate = noise(1, 70, 900), noise(2, 66, 900), noise(3, 70, 66)
    wanted = fixed16.product(a, b)
    assert_same(product(backend, a, b, rectify=True), np.maximum(wanted, 0))
    assert_same(product(backend, a, b, gate=backend.upload(gate)), np.where(gate > 0, wanted, 0))
    factors, out = [backend.upload(x) for x in (a, b)], soiled(backend, 70, 66)
    for first, terms in ((0, 256), (256, 644)):
        parts = (bricks(backend, x.narrow(1, first, terms)) for x in factors)
        backend.bind([multiply(*parts, terms, out, resume=first > 0)])()
    assert_same(download(backend, out), wanted)
    pieces = soiled(backend, 1, 3, 70, 66)
    backend.bind([multiply_in_pieces(*(bricks(backend, x) for x in factors), 900, pieces)])()
    each = [fixed16.product(a[:, first : first + 384], b[:, first : first + 384]) for first in (0, 384, 768)]
    assert_same(download(backend, pieces)[0], np.stack(each))


@pytest.mark.parametrize(("shards", "rows", "terms"), [(1, 130, 67), (3, 192, 260), (1, 1, 1), (2, 65, 9)])
def test_a_matrix_and_its_shards_transposes_are_quantised_at_once(backend, shards, rows, terms):
    x = backend.upload(noise(1, shards * rows, terms))
    views = x, x.reshape(shards, rows, terms).transpose()
    apart, together = (
        [quantize(view, backend.zeros((brick_words(*view.shape),), np.int32)) for view in views] for _ in "12"
    )
    both = joined(*together)
    assert bool(both) == (rows != 65)
    backend.bind([*apart, *([both] if both else together)])()
    for one, other in zip(apart, together, strict=True):
        assert np.array_equal(*(download(backend, launch.arguments["out"]) for launch in (one, other)))


def test_rows_of_zeros_outliers_subnormals_and_nan(backend):
    rows = noise(1, 12, 200)
    rows[0], rows[1], rows[2], rows[3] = 0, -0.0, rows[2] * 1e-42, rows[3] * 1e-25
    rows[4, 7], rows[5], rows[6], rows[7] = 1e9, 1, -1, np.sign(rows[7]) * 1e15
    rows[9, 130], rows[10, 0], rows[11, 199] = np.nan, np.inf, -np.inf
    out = product(backend, rows, rows)
    assert_same(out, fixed16.product(rows, rows))
    assert np.isnan(out[9:]).all() and np.isnan(out[:, 9:]).all() and np.isfinite(out[:9, :9]).all()
    assert not out[:3, :9].any() and out[5, 6] == pytest.approx(-200, rel=1e-5)


def test_a_long_tail_keeps_its_weight(cpu):
    """Each row is a softmax's gradient. Rounded to nearest, the first block's tail would weigh nothing."""
    rows = np.abs(noise(1, 4096, 128, bound=1e-5))
    rows[:, 5] = -1
    tails = np.float64(product(cpu, rows, np.float32(np.arange(128) != 5)[None]))
    assert tails.sum() == pytest.approx(rows[rows > 0].sum(dtype=np.float64), rel=0.02)


@pytest.mark.parametrize("spreads", [False, True])
@pytest.mark.parametrize(
    ("window", "shape", "places"),
    [
        (Window(1, 1, 0), (2, 1, 1, 1), (1, 1)),
        (Window(3, 1, 1), (4, 9, 8, 19), (9, 8)),
        (Window(7, 2, 3), (2, 13, 17, 3), (14, 12)),
        (Window(2, 3, 4), (2, 5, 4, 131), (7, 6)),
    ],
)
def test_windows_are_quantised_as_the_matrix_that_they_stand_for(backend, window, shape, places, spreads):
    (size, stride, offset), images = window, noise(1, *shape)
    framed, step = np.zeros((shape[0], 80, 80, shape[3]), np.float32), stride if spreads else 1
    framed[:, 20::step, 20::step][:, : shape[1], : shape[2]] = images
    start, step = (20 + offset - size + 1, 1) if spreads else (20 - offset, stride)
    taps = sliding_window_view(framed, (size, size), (1, 2))[:, start::step, start::step]
    taps = (taps[..., ::-1, ::-1] if spreads else taps)[:, : places[0], : places[1]]
    matrix = np.moveaxis(taps, 3, -1).reshape(-1, size * size * shape[3])
    for shards, wanted in ((0, matrix), (2, matrix.reshape(2, -1, matrix.shape[1]).swapaxes(1, 2))):
        assert window_shape(window, shape, places, shards) == wanted.shape
        out = soiled(backend, brick_words(*wanted.shape), dtype=np.int32)
        backend.bind([quantize_windows(window, backend.upload(images), places, spreads, shards, out)])()
        plain = bricks(backend, backend.upload(wanted.copy()))
        assert np.array_equal(download(backend, out), download(backend, plain))


def attention(backend, q, k, v, g, is_causal, mask=None, rate=0.0, place=None):
    (examples, heads, queries, depth), pitch = q.shape, pitch_for(q.shape[3], v.shape[3])
    how = Attending(queries, k.shape[2], pitch, 1 / math.sqrt(depth), is_causal, rate)
    launches, results = [], [soiled(backend, *x.shape) for x in (g, q, k, v)]

    def tokens(x, partner=None):
        out = soiled(backend, token_words(x.shape, pitch), dtype=np.int32)
        launches.append(
            quantize_tokens(backend.upload(x.swapaxes(1, 2).copy()).permute(0, 2, 1, 3), pitch, out, partner)
        )
        return out

    given, statistics = [*map(tokens, (q, k, v))], soiled(backend, statistics_size(examples, heads, queries))
    extras = [None if x is None else backend.upload(np.array(x)) for x in (mask, place)]
    for sweep, out in zip(Sweep, results, strict=True):
        gradient = tokens(g, results[0]) if sweep else None
        launches.append(attend(sweep, how, *given, gradient, statistics, out, *extras).amend(key=77))
    backend.bind(launches)()
    return [download(backend, out) for out in results]


def inputs(stack, queries, keys, depth, width):
    shapes = (queries, depth), (keys, depth), (keys, width), (queries, width)
    return [noise(seed, *stack, *shape, bound=3) for seed, shape in enumerate(shapes, 1)]


@pytest.mark.parametrize(
    ("stack", "sizes", "is_causal", "has_mask", "rate"),
    [
        ((1, 1), (1, 1, 1, 1), True, False, 0),
        ((2, 3), (7, 7, 5, 5), True, False, 0),
        ((1, 2), (200, 200, 64, 64), True, False, 0),
        ((1, 1), (128, 192, 32, 32), False, False, 0),
        ((2, 1), (70, 131, 33, 100), False, True, 0.25),
        ((1, 2), (131, 70, 20, 40), True, True, 0.5),
    ],
)
def test_attention_has_the_bits_of_its_definition(backend, stack, sizes, is_causal, has_mask, rate):
    given, square = inputs(stack, *sizes), (*stack, *sizes[:2])
    mask = noise(5, *square) * has_mask
    if has_mask:
        mask[mask < -0.5], mask[..., 3, :], mask[..., 4, :] = -np.inf, -np.inf, np.finfo(np.float32).min
        mask[..., 66, :64] = -np.inf
    draws = _draw(U(77), np.arange(mask.size, dtype=U)).reshape(square) >> U(40)
    kept = np.where(draws < rate * 2**24, 0, 1 / (1 - rate))
    visible = np.tri(*sizes[:2], dtype=bool) | (not is_causal)
    ours = attention(backend, *given, is_causal, mask if has_mask else None, rate)
    for at in np.ndindex(stack):
        wanted = fixed16.attention(*(x[at] for x in given), sizes[2] ** -0.5, visible, mask[at], kept[at])
        for result, right in zip(ours, wanted, strict=True):
            assert_same(result[at], right)


def test_a_later_token_changes_no_earlier_output_and_a_lone_query_has_its_rows_bits(backend):
    q, k, v, g = inputs((1, 2), 150, 150, 24, 24)
    whole = attention(backend, q, k, v, g, True)[0]
    k[:, :, 101], v[:, :, 102], v[:, :, 103] = np.nan, np.inf, 1e20
    spoilt = attention(backend, q, k, v, g, True)[0]
    assert_same(spoilt[:, :, :101], whole[:, :, :101])
    assert np.isnan(spoilt[:, :, 101:]).all()
    for place in (0, 63, 64, 100):
        row = np.s_[:, :, place : place + 1]
        assert_same(attention(backend, q[row], k, v, g[row], True, place=[place])[0], whole[row])
