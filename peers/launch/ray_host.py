"""The Ray actor that holds one slot of a cluster, and runs a daemon in it."""

import socket
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import ray

from mesh.peers.launch.child import Child, Exit
from mesh.peers.store import checkpoints
from mesh.peers.store.ledger import LEDGER_NAME, Ledger

Files = Mapping[str, bytes]
_HEAD_BYTES = 128


def checkpoint_heads(folder: Path) -> Files:
    """How each checkpoint starts. A step's file may be written again, and its header then differs."""
    heads = {}
    for *_, path in checkpoints.listing(folder):
        with suppress(FileNotFoundError), path.open("rb") as file:
            heads[path.name] = file.read(_HEAD_BYTES)
    return heads


class Host:
    def __init__(self, keys: Files, state: Files) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="mesh-")
        self._keys, self._state = Path(self._folder.name, "keys"), Path(self._folder.name, "state")
        for folder, files in ((self._keys, keys), (self._state, state)):
            folder.mkdir(0o700)
            for name, data in files.items():
                (folder / name).write_bytes(data)
        self._child: Child | None = None
        self._lines: deque[str] = deque(maxlen=1000)

    def endpoint(self, port: int) -> str:
        """The node's address, with a free port for 0."""
        host = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
            return f"tcp://{f'[{host}]' if ':' in host else host}:{port or probe.getsockname()[1]}"

    def start(self, arguments: Sequence[str], job: bytes = b"") -> int:
        """Start the daemon, in place of any that runs. Returns its process id."""
        self.stop()
        self._child = Child(
            [*arguments, f"--state={self._state}", f"--keys={self._keys}"], job, self._lines.append
        )
        return self._child.pid

    def poll(self) -> tuple[Exit | None, list[str]]:
        """How the daemon ended, if it has; and the new lines of its log."""
        end = self._child.poll() if self._child else None
        return end, [self._lines.popleft() for _ in range(len(self._lines))]

    def stop(self) -> None:
        if self._child:
            self._child.release()
            self._child.wait()

    def state(self, known: Files) -> Files:
        """The state folder, without checkpoints whose heads are known. Empty until it has a checkpoint."""
        saved = checkpoint_heads(self._state)
        news = [self._state / name for name, head in saved.items() if known.get(name) != head]
        files: dict[str, bytes] = {}
        for path in (*news, *self._state.glob("*.csv")):
            with suppress(FileNotFoundError):
                files[path.name] = path.read_bytes()
        if not saved:
            return {}
        with closing(Ledger(self._state)) as ledger:
            return files | {LEDGER_NAME: ledger.serialize()}

    def close(self) -> None:
        self.stop()
        self._folder.cleanup()
