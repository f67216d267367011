"""`mesh`, noting when each step ends: `python -m bench.timed_peer FILE COUNTS STRETCH peer ...`.

COUNTS is empty, or the shards of each rank, such as 7,7,2, which then stand whatever the peers' speeds are.
The program's calls take STRETCH times as long, by sleeping, as on a slower machine.
"""

import sys
import time
from unittest import mock

from mesh.exchange import balance
from mesh.peers import cli
from mesh.state.replica import Replica
from mesh.views.training.trainer import Trainer


def stretch(name: str, factor: float) -> None:
    honest = getattr(Trainer, name)

    def stretched(*arguments: object) -> object:
        began_s = time.thread_time()
        result = honest(*arguments)
        time.sleep((factor - 1) * (time.thread_time() - began_s))
        return result

    setattr(Trainer, name, stretched)


def main(path: str, counts: str, factor: str) -> None:
    for name in ("compute", "apply", "run_alone") if float(factor) > 1 else ():
        stretch(name, float(factor))
    honest = Replica.advance
    with open(path, "w", buffering=1) as file:

        def advance(replica: Replica, done: int, asked: int) -> int:
            honest(replica, done, asked)
            print(time.monotonic(), replica.step, file=file)
            return done

        mock.patch.object(Replica, "advance", advance).start()
        if counts:
            forced = dict(enumerate(map(int, counts.split(","))))
            mock.patch.object(
                balance, "_even", lambda _, ranks: {rank: forced[rank] for rank in ranks}
            ).start()
        cli.main()


if __name__ == "__main__":
    main(sys.argv.pop(1), sys.argv.pop(1), sys.argv.pop(1))
