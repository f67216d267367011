"""`mesh run --ray`: let Ray place the daemons, and replace those whose node is lost."""

import logging
import socket
import sys
import time
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from mesh.errors import BadValue, MeshError, StorageError, Unreachable
from mesh.peers.files import write_atomically
from mesh.peers.launch.child import Exit
from mesh.peers.launch.launcher import Launch, Launcher
from mesh.peers.launch.ray_host import Files, Host, checkpoint_heads
from mesh.peers.logs import relay
from mesh.peers.net import keys
from mesh.peers.store import checkpoints

_log = logging.getLogger("mesh")
_PLACEMENT_S, _CALL_S, _COLLECT_EVERY_S = 300.0, 60.0, 60.0
_LAST_COPY_S = 600.0
_PLACEMENT_TRIES = 4


class RayLauncher(Launcher):
    """A state folder lives and dies with its slot. Copies come back now and then, and at the end."""

    keys: Path

    def __init__(self, launch: Launch, address: str) -> None:
        super().__init__(launch)
        if "auto" in launch.devices:
            raise BadValue("--ray reserves a slot for each peer, so --device must say cpu or cuda")
        self._address, self._threads, self.keys = address, launch.threads or 1, launch.scratch / "keys"
        self._exits = ExitStack()
        self._hosts: dict[int, Any] = {}
        self._polls: dict[int, Any] = {}
        self._moved: set[int] = set()
        self._collect_s = time.monotonic() + _COLLECT_EVERY_S

    def start(self) -> None:
        # Ray prints its notices to standard output, which is for results.
        self._exits.enter_context(redirect_stdout(sys.stderr))
        _connect(self._address)
        self._exits.callback(ray.shutdown)
        keys.generate(self.keys)
        for rank in self.ranks:
            self._place(rank, _files(self._launch.folders[rank], "*"))
        for rank in self.ranks:
            self._start(rank)

    def check(self, restart: bool) -> None:
        super().check(restart)
        if time.monotonic() >= self._collect_s:
            self._collect(_CALL_S)
            self._collect_s = time.monotonic() + _COLLECT_EVERY_S

    def close(self) -> None:
        with self._exits:
            if self._hosts:
                self._on_all("stop")
                is_safe = self._collect(_LAST_COPY_S)
                self._on_all("close")
                # An error that is already ending the run says more, and the warnings have told of this one.
                if not is_safe and sys.exception() is None:
                    raise StorageError(
                        "no peer's last state came back from Ray, so the run can be resumed or verified "
                        "only as far as an earlier copy, if there is one"
                    )

    def _exit_of(self, rank: int) -> Exit | None:
        # A call to a node that has just died hangs until Ray notices, so no poll is waited for.
        call = self._polls.pop(rank, None) or self._hosts[rank].poll.remote()
        if not ray.wait([call], timeout=0.02)[0]:
            self._polls[rank] = call
            return None
        try:
            end, lines = ray.get(call)
        except RayError:
            del self._hosts[rank]
            return Exit(-1, "its Ray worker or node was lost")
        for line in lines:
            relay(rank, line)
        return Exit(*end) if end else None

    def _restart(self, rank: int) -> None:
        if rank not in self._hosts:
            self._place(rank, {})
            self._moved.add(rank)
        self._start(rank)

    def _place(self, rank: int, state: Files) -> None:
        """Find a slot for a rank, and learn its address."""
        is_gpu, port = self._launch.devices[rank] == "cuda", self._launch.port
        needs = {"num_cpus": 1 if is_gpu else self._threads, "num_gpus": int(is_gpu)}
        wanted, actor = "a GPU" if is_gpu else f"{self._threads} CPU", ray.remote(Host)
        secrets = _files(self.keys, "*.key") | _files(self.keys, "peer.key_secret")
        # Until Ray notices that a node is dead, it may choose that one.
        for _ in range(_PLACEMENT_TRIES):
            host = actor.options(scheduling_strategy="SPREAD", **needs).remote(secrets, state)
            call = host.endpoint.remote(port + rank if port else 0)
            if not ray.wait([call], timeout=15)[0]:
                _log.warning("waiting up to %g s for Ray to find %s for rank %d", _PLACEMENT_S, wanted, rank)
            try:
                self._hosts[rank], self.endpoints[rank] = host, ray.get(call, timeout=_PLACEMENT_S)
                return
            except TimeoutError as error:
                raise MeshError(f"Ray found no slot with {wanted} for rank {rank}") from error
            except RayError as error:
                cause = _cause(error)
        raise MeshError(f"Ray cannot start rank {rank}; is lockstep-mesh installed on every node? {cause}")

    def _start(self, rank: int) -> None:
        """A slot that is lost meanwhile shows at the next poll."""
        self._polls.pop(rank, None)
        address = [f"--address={self.endpoints[rank]}"] * (rank in self._moved)
        with suppress(RayError):
            arguments = [*self._arguments(rank, self._threads), *address]
            call = self._hosts[rank].start.remote(arguments, self._launch.job)
            self.pids[rank] = ray.get(call, timeout=_CALL_S)

    def _collect(self, timeout_s: float) -> bool:
        """Return False if a copy failed and no other makes up for it. Any one peer's holds the whole run."""
        has_failed = has_copy = False
        for rank, host in self._hosts.items():
            folder = self._launch.folders[rank]
            try:
                folder.mkdir(parents=True, exist_ok=True)
                files = ray.get(host.state.remote(checkpoint_heads(folder)), timeout=timeout_s)
                for name, data in files.items():
                    write_atomically(folder / Path(name).name, data)
                checkpoints.prune(folder)
                has_copy |= bool(files)
            except (RayError, StorageError, OSError) as error:
                _log.warning("cannot copy the state of rank %d to %s: %s", rank, folder, _cause(error))
                has_failed = True
        return has_copy or not has_failed

    def _on_all(self, method: str) -> None:
        calls = [getattr(host, method).remote() for host in self._hosts.values()]
        ray.wait(calls, num_returns=len(calls), timeout=_CALL_S)


def _connect(address: str) -> None:
    try:
        if address != "auto":
            # Ray itself would keep trying for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ValueError, OverflowError) as error:
        raise BadValue(f"--ray takes the head node's HOST:PORT, or auto; not {address!r}") from error
    except (OSError, RuntimeError, RayError) as error:
        raise Unreachable(f"cannot reach a Ray cluster at {address}: {error}") from error


def _cause(error: Exception) -> str:
    """Ray puts a remote traceback before it."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def _files(folder: Path, pattern: str) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}
