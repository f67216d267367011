"""The cubic against published digests, from real daemons."""

import numpy as np
import pytest

from mesh.views.spec.features import spread
from tests.support.jobs import train_alone, undisturbed

STEPS, STRIDE = 262_144, 16_384
# FNV-1a 64. The first column is what the alpha-c-mesh project reports; the second is from a NumPy model.
DIGESTS = {
    "samples": ("88ad9ee53d7f193d", "88ad9ee53d7f193d"),
    "trail": ("10e3ab33652a552e", "04d85354c88767c8"),
    "params": ("48104fa8535ef973", "73aad2a4253be957"),
    "losses": ("e511adc40fd1a525", "6e39176d298f3bd5"),
    "inference": ("6612dd70d4a88dc4", "7b84d422266c0c9e"),
}


def fnv(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return f"{value:016x}"


def on_gpu(*values):
    """A step may wait for its turn on a card that other tests share."""
    return pytest.param(*values, marks=[pytest.mark.gpu, pytest.mark.timeout(1200)])


@pytest.mark.parametrize(
    ("devices", "shards"),
    [
        ("cpu", 1),
        ("cpu", 2),
        pytest.param("cpu,cpu", 2, marks=pytest.mark.slow),
        on_gpu("cuda", 1),
        on_gpu("cuda", 2),
        on_gpu("cuda,cpu", 2),
    ],
)
def test_published_digests(make_group, devices, shards):
    group = make_group(len(devices.split(",")), start=False)
    for rank, device in enumerate(devices.split(",")):
        group.start(rank, device=device)
    group.ready()
    group[0].init(shards=shards, paused=True)
    trail = b""
    for step in range(STRIDE, STEPS + 1, STRIDE):
        group[0].resume(until=step)
        group.until(0, lambda status, step=step: status["step"] == step)
        trail += group[0].dump()[:16]
    assert group.agree("paused")["counters"] == {"steps": STEPS, "timeouts": 0, "inits": 1}
    for rank in group.ranks:
        page = group[rank].dump()
        found = {
            "samples": page[0x100:0x900],
            "trail": trail,
            "params": page[:16],
            "losses": page[0x900:0xD00],
            "inference": group[rank].predict(spread(64)).tobytes(),
        }
        assert {name: fnv(data) for name, data in found.items()} == {
            name: columns[shards - 1] for name, columns in DIGESTS.items()
        }


def numpy_model(x, y, shards, steps):
    f = np.float32
    p, inv_batch = np.zeros(4, f), f(1) / f(32 * shards)
    for t in steps:
        gradients = []
        for k in range(shards):
            i = (8 * np.arange(32) + (t * shards + k) % 256) % 256
            x2 = x[i] * x[i]
            x3 = x2 * x[i]
            e = (((p[0] + p[1] * x[i]) + p[2] * x2) + p[3] * x3) - y[i]
            g = f(2) * e
            v = np.stack([e * e, g, g * x[i], g * x2, g * x3], axis=1)
            while len(v) > 1:
                v = v[: len(v) // 2] + v[len(v) // 2 :]
            gradients.append(v[0])
        while len(gradients) > 1:
            gradients = [sum(gradients[j + 1 : j + 2], gradients[j]) for j in range(0, len(gradients), 2)]
        p = p - (f(0.005) * gradients[0][1:]) * inv_batch
    return p


@pytest.mark.parametrize("shards", [3, 7, 16, 1024])
def test_any_number_of_shards_follows_a_numpy_model(device, shards):
    first = 2**32 - 4
    page = train_alone(None, 9, shards, first_step=first, device=device).page
    assert page.params.tobytes() == numpy_model(page.x, page.y, shards, range(first, first + 9)).tobytes()


def test_a_fresh_page_has_the_stated_layout(make_group):
    group = make_group(3, ipc=True)
    assert group[0].dump() == bytes(4096)
    group[2].init(paused=True)
    page = group[1].dump()
    assert np.frombuffer(page[:0x1C], "<f4")[[0, 1, 2, 3, 4, 6]].tolist() == [
        *[0.0] * 4,
        np.float32(0.005),
        np.float32(1) / np.float32(96),
    ]
    assert np.frombuffer(page[0x14:0x30], "<u4")[[0, 2, 3, 4, 5, 6]].tolist() == [64, 0, 0, 0, 0, 0]
    assert page[0x900:] == bytes(0x700)


def test_steps_cross_two_to_the_32(make_group):
    group, first = make_group(), 2**32 - 100
    group[1].init(steps=300, first_step=first, paused=True)
    group[0].set_lr(0.01, at_step=2**32 + 1)
    group[0].resume()
    status = group.agree("finished")
    assert status["digest"] == undisturbed(None, 300, 2, [(2**32 + 1, 0.01)], first)
    words = np.frombuffer(group[1].dump(), "<u4")
    assert (status["step"], words[0x1C // 4], words[0x2C // 4]) == (2**32 + 200, 200, 1)
