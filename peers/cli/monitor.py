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
        self.sighting, self.is_wanted = Sighting(endpoint, None, "connecting"), True
        self._client = Client(endpoint, keys=keys, timeout=_TIMEOUT_S)
        self.thread = threading.Thread(target=self._watch, args=(once,), daemon=True)
        self.thread.start()

    def _watch(self, once: bool) -> None:
        while self.is_wanted:
            try:
                self.sighting = Sighting(self._client.endpoint, self._client.status(losses=True), "")
            except MeshError as error:
                self.sighting = Sighting(self._client.endpoint, None, str(error))
            if once:
                return
            time.sleep(_REFRESH_S)


def _members(sightings: Sequence[Sighting]) -> list[str]:
    """Their addresses, as the peer that is furthest on has them. One that answers stays where it does."""
    statuses = [sighting.status for sighting in sightings if sighting.status]
    if not statuses:
        return [sighting.endpoint for sighting in sightings]
    status = max(statuses, key=lambda status: (len(status["peers"]), status["step"]))
    reached = {s.status["rank"]: s.endpoint for s in sightings if s.status}
    ranks = {*status.get("members", range(len(status["peers"]))), *reached}
    return [reached.get(rank) or status["peers"][rank] for rank in sorted(ranks)]


def monitor(endpoints: Sequence[str], keys: Path | None, once: bool) -> None:
    """Given one address, watch its peer's whole group, as members come and go."""
    console, history = Console(), LossHistory()
    once = once or not console.is_terminal
    watchers = {endpoint: _Watcher(endpoint, keys, once) for endpoint in endpoints}
    follows_group = len(watchers) == 1

    def look() -> list[Sighting]:
        nonlocal watchers
        if follows_group:
            wanted = _members([watcher.sighting for watcher in watchers.values()])
            earlier, watchers = watchers, {ep: watchers.get(ep) or _Watcher(ep, keys, once) for ep in wanted}
            for endpoint, watcher in earlier.items():
                watcher.is_wanted = endpoint in watchers
        sightings = [watcher.sighting for watcher in watchers.values()]
        history.add(sightings)
        return sightings

    if once:
        for _ in range(2):
            for watcher in watchers.values():
                watcher.thread.join()
            sightings = look()
        if not console.is_terminal:
            console.width = max(console.width, 140)
        console.print(render(sightings, history, console.width))
        if not any(sighting.status for sighting in sightings):
            raise Unreachable("no peer answered")
        return
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(render(look(), history, console.width), refresh=True)
            time.sleep(_REFRESH_S / 2)
