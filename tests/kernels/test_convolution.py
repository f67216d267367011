"""Convolutions against products of their written-out windows, to the bit, on each backend."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh.kernels import OutOfMemory
from mesh.kernels.common.tilings import CORRELATION_TILES, SLIDE_TILES, Windowing
from mesh.kernels.core.backend import download
from mesh.kernels.core.tensor import Memory
from mesh.kernels.cpu.backend import CpuBackend
from mesh.kernels.linalg import convolution
from mesh.kernels.linalg.convolution import Window, convolve, convolve_transposed, weight_gradient
from mesh.kernels.linalg.matmul import piece_length
from tests.kernels.test_kernels import chains
from tests.support.jobs import noise


def pixels(images, rows, columns):
    """Those at each of `rows` and `columns`, with zeros for the ones outside."""
    framed = np.pad(images, [(0, 0), (0, 1), (0, 1), (0, 0)])
    rows, columns = (
        np.where((at >= 0) & (at < side), at, side)
        for at, side in zip((rows, columns), images.shape[1:3], strict=True)
    )
    return framed[:, rows[:, None], columns]


def windows_of(large, window, down, across):
    rows, columns = (np.arange(places) * window.stride - window.offset for places in (down, across))
    taps = [pixels(large, rows + y, columns + x) for y, x in np.ndindex(window.size, window.size)]
    return np.concatenate(taps, 3)


def product(a, b):
    return chains(a.reshape(1, -1, len(b)), np.ascontiguousarray(b)[None]).reshape(*a.shape[:-1], -1)


def spread_by_phases(small, weight, window, shape):
    large, (size, stride, offset) = np.zeros(shape, np.float32), window
    for top, left in np.ndindex(min(stride, shape[1]), min(stride, shape[2])):
        rows, columns = np.arange(top, shape[1], stride) + offset, np.arange(left, shape[2], stride) + offset
        taps = [
            (y, x)
            for y in range(rows[0] % stride, size, stride)
            for x in range(columns[0] % stride, size, stride)
        ]
        if taps:
            terms = np.concatenate(
                [pixels(small, (rows - y) // stride, (columns - x) // stride) for y, x in taps], 3
            )
            large[:, top::stride, left::stride] = product(
                terms, np.concatenate([weight[tap].T for tap in taps])
            )
    return large


def check_convolution(backend, window, images, height, width, channels, filters, shards=1, pieces=1):
    down, across = (-(-side // window.stride) for side in (height, width))
    large = noise(1, shards * images, height, width, channels)
    small = noise(2, shards * images, down, across, filters)
    weight = noise(3, window.size, window.size, channels, filters)
    windows = windows_of(large, window, down, across)
    biases, terms = (noise(4, filters), noise(5, channels)), windows.shape[3]
    left, right = windows.reshape(shards, -1, terms).swapaxes(1, 2), small.reshape(shards, -1, filters)
    length = piece_length(right.shape[1], pieces)
    cuts = [slice(start, start + length) for start in range(0, right.shape[1], length)]
    wanted = [
        product(windows, weight.reshape(terms, filters)) + biases[0],
        spread_by_phases(small, weight, window, large.shape) + biases[1],
        np.stack([chains(left[..., cut].copy(), right[:, cut].copy()) for cut in cuts], 1),
    ]
    outs = [backend.upload(np.full_like(array, np.nan)) for array in wanted]
    large, small, weight, *biases = map(backend.upload, (large, small, weight, *biases))
    launches = [
        convolve(window, large, weight, outs[0], biases[0]),
        convolve_transposed(window, small, weight, outs[1], biases[1]),
        weight_gradient(window, large, small, outs[2]),
    ]
    backend.bind(launches)()
    assert [
        download(backend, out).tobytes() == array.tobytes() for out, array in zip(outs, wanted, strict=True)
    ] == [True] * 3


WINDOWS = st.builds(Window, st.sampled_from([1, 2, 3, 4, 7]), st.integers(1, 4), st.integers(0, 4))
SIDES, DEPTHS = st.integers(1, 13), st.sampled_from([1, 3, 4, 16, 17, 32, 40, 70])


@settings(max_examples=80)
@given(WINDOWS, st.integers(1, 5), SIDES, SIDES, DEPTHS, DEPTHS, st.integers(1, 3), st.integers(1, 3))
def test_a_convolution_has_the_chains_of_a_product(
    backend, window, images, height, width, channels, filters, shards, pieces
):
    check_convolution(backend, window, images, height, width, channels, filters, shards, pieces)


@pytest.mark.gpu
@pytest.mark.parametrize("index", range(max(len(SLIDE_TILES), len(CORRELATION_TILES))))
@pytest.mark.parametrize(("channels", "filters"), [(20, 68), (19, 67)])
def test_each_tile_gives_the_same_convolution(cuda, index, channels, filters, monkeypatch):
    for name, tiles in {"choose_slide": SLIDE_TILES, "choose_correlation": CORRELATION_TILES}.items():
        tile = tiles[index % len(tiles)]
        monkeypatch.setattr(convolution, name, lambda *given, tile=tile: Windowing(*tile, given[-1]))
    check_convolution(cuda, Window(3, 2, 1), 5, 17, 19, channels, filters, 2, 3)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "sizes", [(2, 3, 3, 531, 300), (2, 3, 3, 270, 1400), (4, 29, 31, 2, 5), (500, 3, 1, 4, 5)]
)
def test_blocks_and_threads_keep_a_convolution(threads, sizes):
    check_convolution(CpuBackend(threads), Window(3, 2, 1), *sizes, 2, 2)


def test_images_beyond_the_reach_of_an_index_are_refused():
    images = Memory("cpu", 0, 2**40).tensor((2048, 1024, 1024, 1))
    with pytest.raises(OutOfMemory, match="over 2\\^31 pixels"):
        convolve(Window(1, 1, 0), images, images.memory.tensor((1, 1, 1, 1)), images)
