"""`mesh monitor`: a live view of every peer of a group."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.live import Live

from mesh.errors import MeshError, Unreachable
from mesh.peers.cli.screen import LossHistory, Sighting, render
from mesh.peers.client import Client

_REFRESH_S = 0.5
_TIMEOUT_S = 1.0


class _Watcher:
    """Each peer has its own thread, so that a silent one delays no other."""

    def __init__(self, endpoint: str, keys: Path | None, once: bool) -> None:
        self.sighting = Sighting(endpoint, None, "connecting")
        self._client = Client(endpoint, keys=keys, timeout=_TIMEOUT_S)
        self.thread = threading.Thread(target=self._watch, args=(once,), daemon=True)
        self.thread.start()

    def _watch(self, once: bool) -> None:
        while True:
            try:
                self.sighting = Sighting(self._client.endpoint, self._client.status(losses=True), "")
            except MeshError as error:
                self.sighting = Sighting(self._client.endpoint, None, str(error))
            if once:
                return
            time.sleep(_REFRESH_S)


def monitor(endpoints: Sequence[str], keys: Path | None, once: bool) -> None:
    """Given one address, watch the whole group that its peer lists."""
    console, history = Console(), LossHistory()
    once = once or not console.is_terminal
    watchers = [_Watcher(endpoint, keys, once) for endpoint in dict.fromkeys(endpoints)]

    def look() -> list[Sighting]:
        first = watchers[0].sighting
        if len(watchers) == 1 and first.status and len(first.status["peers"]) > 1:
            rank, peers = first.status["rank"], first.status["peers"]
            watchers[:] = [
                watchers[0] if i == rank else _Watcher(peer, keys, once) for i, peer in enumerate(peers)
            ]
        sightings = [watcher.sighting for watcher in watchers]
        history.add(sightings)
        return sightings

    if once:
        for _ in range(2):
            for watcher in watchers:
                watcher.thread.join()
            sightings = look()
        if not console.is_terminal:
            console.width = max(console.width, 120)
        console.print(render(sightings, history, console.width))
        if not any(sighting.status for sighting in sightings):
            raise Unreachable("no peer answered")
        return
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(render(look(), history, console.width), refresh=True)
            time.sleep(_REFRESH_S / 2)
