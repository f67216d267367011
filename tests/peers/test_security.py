"""Keys, roles, and listening beyond loopback."""

import shutil
import stat

import pytest

from mesh.peers import Client, MeshError, Refused
from mesh.peers.text import cell, printable
from tests.support.daemons import free_endpoint, free_port, mesh
from tests.support.jobs import undisturbed


def keygen(folder):
    mesh("keygen", folder)
    return folder


def test_keys_are_private_and_never_overwritten(tmp_path):
    keys = keygen(tmp_path / "keys")
    assert stat.S_IMODE(keys.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in keys.iterdir()] == [0o600] * 6
    assert "never overwrites" in mesh("keygen", keys, fails=True)


def test_only_listed_keys_get_in_and_a_monitor_only_reads(make_group, tmp_path):
    keys, foreign, watcher = keygen(tmp_path / "keys"), keygen(tmp_path / "foreign"), tmp_path / "watcher"
    group = make_group(keys=keys)
    group[0].init(steps=300)
    assert group.agree("finished")["digest"] == undisturbed(None, 300, 2)
    endpoint = group.endpoints[0]
    with pytest.raises(MeshError, match="needs --keys"):
        Client(endpoint, timeout=1).init()
    with pytest.raises(MeshError, match="other keys"):
        Client(endpoint, keys=foreign, timeout=1).init()
    # Now the stranger knows the group's public key, which is no secret.
    shutil.copy(keys / "peer.key", foreign)
    with pytest.raises(Refused, match="does not know our key"):
        Client(endpoint, keys=foreign).status()
    watcher.mkdir()
    for name in ("peer.key", "monitor.key_secret"):
        shutil.copy(keys / name, watcher)
    monitor = Client(endpoint, keys=watcher)
    for call in (monitor.init, monitor.pause, monitor.stop, lambda: monitor.op(1), lambda: monitor.evict(1)):
        with pytest.raises(Refused, match="a monitor's key may not"):
            call()
    assert monitor.status()["counters"] == {"steps": 300, "timeouts": 0, "inits": 1}
    assert "digests agree" in mesh("monitor", endpoint, "--once", "--keys", watcher)


def test_a_peer_without_the_keys_cannot_join(make_group, tmp_path):
    group = make_group(keys=keygen(tmp_path / "keys"), start=False, timeout=1)
    group.start(0)
    group.start(1, keys=None)
    group.ready(0)
    assert Client(group.endpoints[1], timeout=60).dump() == bytes(4096)
    with pytest.raises(Refused, match="rank 1 is away"):
        group[0].init()
    group.until(0, lambda status: "its keys are not ours" in str(status["trouble"]))
    group.kill(1)
    group.start(1)
    group.until(0, lambda status: not status["trouble"])
    group.ready()
    group[0].init(steps=10)
    assert group.agree("finished")["digest"] == undisturbed(None, 10, 2)


def test_listening_beyond_loopback_without_keys_is_refused(tmp_path):
    peer = "peer", "--rank", 0, "--peers", free_endpoint(), "--state", tmp_path
    for host in ("0.0.0.0", "*", "[::]"):
        message = mesh(*peer, "--bind", f"tcp://{host}:{free_port()}", fails=True)
        assert "mesh keygen" in message and "--insecure" in message


def test_a_bind_address_may_differ_from_the_advertised_one(make_group):
    port = free_port()
    group = make_group(endpoints=[f"tcp://localhost:{port}", free_endpoint()], start=False)
    group.start(0, bind=f"tcp://127.0.0.1:{port}")
    group.start(1)
    group.ready()
    group[1].init(steps=100)
    assert group.agree("finished")["digest"] == undisturbed(None, 100, 2)


def test_other_peoples_text_stays_text():
    assert printable("a\x1b[2J\nb\x9b\u202eé") == "a\\x1b[2J\\nb\\x9b\\u202eé"
    assert [cell(text) for text in ("=1+1", "@x", "-cmd", "-1.5", "cat")] == [
        *("'=1+1", "'@x", "'-cmd"),
        *("-1.5", "cat"),
    ]
