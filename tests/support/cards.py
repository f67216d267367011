"""Real processes that share one card, and drive their carriers as a peer would."""

import importlib
import subprocess
import sys
import time
from pathlib import Path

from tests.support.daemons import environment
from tests.support.wires import host_total

PATIENCE_S = 60


def wait_until(condition, carrier=None):
    deadline_s = time.monotonic() + PATIENCE_S
    while not condition():
        assert not (carrier and carrier.failure), carrier.failure
        assert time.monotonic() < deadline_s, f"still waiting for {condition}"
        time.sleep(0.001)


class Seat:
    """One process's place. The processes meet through files."""

    def __init__(self, folder, place, peers):
        self.folder, self.place, self.peers = folder, place, peers
        self.own_folder, self._tickets = folder / str(place), 0

    def tell(self, name, data=b""):
        (draft := self.folder / f"{name}.draft").write_bytes(data)
        draft.rename(self.folder / name)

    def hear(self, name):
        wait_until((self.folder / name).exists)
        return (self.folder / name).read_bytes()

    def meet(self, name):
        self.tell(f"{name}-{self.place}")
        for place in range(self.peers):
            self.hear(f"{name}-{place}")

    def connect(self, carrier):
        """Nobody ends the earlier connection before all have done with it."""
        self._tickets += 1
        self.meet(name := f"ticket{self._tickets}")
        carrier.abort()
        if not self.place:
            self.tell(name, carrier.new_ticket())
        carrier.connect(self.hear(name), self.place, self.peers)
        wait_until(lambda: carrier.is_connected, carrier)

    def take_round(self, program, carrier, step, spans):
        carrier.start(step, spans)
        wait_until(carrier.is_done, carrier)
        assert carrier.total().tobytes() == host_total(program, step, spans).tobytes(), f"{step=} {spans=}"
        return carrier.apply(step)


def run_on_card(function, peers, folder, **variables):
    """Call it with a Seat in each of so many processes. Return their exit statuses, and their output."""
    command = sys.executable, "-X", "faulthandler", "-m", __name__, function.__module__, function.__name__
    logs = [folder / f"{place}.log" for place in range(peers)]
    processes = []
    try:
        for place, log in enumerate(logs):
            with log.open("w") as file:
                arguments = *command, str(folder), str(place), str(peers)
                processes.append(
                    subprocess.Popen(arguments, env=environment(**variables), stdout=file, stderr=file)
                )
        statuses = [process.wait(3 * PATIENCE_S) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return statuses, "\n".join(log.read_text() for log in logs)


if __name__ == "__main__":
    module, function, folder, place, peers = sys.argv[1:]
    getattr(importlib.import_module(module), function)(Seat(Path(folder), int(place), int(peers)))
