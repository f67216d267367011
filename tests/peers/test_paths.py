"""Each fast path is really taken. A silent fall-back would give the same bits."""

import pytest

from tests.support.daemons import run
from tests.support.jobs import WIDE, undisturbed, write_job


def paths(job, steps, *options):
    """The most steps, or messages, that any peer took on each path."""
    result = run(job, "--steps", steps, "--shards", 4, *options)
    assert result["digest"] == undisturbed(job, steps, 4)
    assert all(sum(peer["paths"].values()) >= steps for peer in result["peers"])
    return {
        path: max(peer["paths"][path] for peer in result["peers"]) for path in result["peers"][0]["paths"]
    }


@pytest.mark.parametrize("link", ["zmq", "shm"])
def test_the_cubic_takes_fused_steps(link):
    """On a busy host, many steps fall back, but not all."""
    assert paths(None, 10_000, "--link", link)["fused"] > 0


def test_fused_steps_are_left_out_when_gradients_are_rechecked():
    assert paths(None, 200, "--recheck", 0.5)["all_gather"] == 200


def test_a_lone_peer_has_no_rounds(job):
    assert paths(job, 20, "--peers", 1)["alone"] == 20


@pytest.mark.parametrize(("link", "path"), [("zmq", "reduce_scatter"), ("shm", "shared_memory")])
def test_large_gradients_are_scattered_or_shared(tmp_path, link, path):
    taken = paths(write_job(tmp_path, WIDE), 30, "--peers", 3, "--link", link, "--timeout", 60)
    assert taken[path] >= 20 and not taken[({"reduce_scatter", "shared_memory"} - {path}).pop()]
