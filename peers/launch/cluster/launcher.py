"""`mesh run --cluster` on task 0: each task starts and restarts its own daemon when the plan says so."""

from collections.abc import Sequence

from mesh.errors import MeshError
from mesh.peers.launch.child import Exit
from mesh.peers.launch.cluster.coordinator import Coordinator
from mesh.peers.launch.cluster.supervisor import Supervisor
from mesh.peers.launch.launcher import Launch, Launcher


class ClusterLauncher(Launcher):
    def __init__(self, launch: Launch, coordinator: Coordinator, shards: int | None) -> None:
        """`shards` are the run's, if they are not the job's."""
        super().__init__(launch)
        self._coordinator, self._own, self.keys = coordinator, Supervisor(launch, coordinator), launch.scratch
        self._shards = shards

    def start(self) -> None:
        self._coordinator.gather()
        self.endpoints = list(self._coordinator.plan.endpoints)
        generation = self._launch.folders[0].parent.name
        self._coordinator.announce(generation=generation, shards=self._shards, starts=(1,) * len(self.ranks))

    @property
    def is_orphaned(self) -> bool:
        return self._coordinator.is_orphaned

    def note_stop(self) -> None:
        self._coordinator.announce(is_stopping=True)

    def check(self, restart: bool) -> None:
        if failure := self._coordinator.failure:
            raise MeshError(failure)
        for rank in list(self.present):
            if cause := self._coordinator.plan.gone[rank]:
                self._give_up(rank, cause, restart and self._launch.covers)
        super().check(restart)

    def close(self) -> None:
        self._coordinator.announce(stage="close")
        self._own.close()
        self._coordinator.wait_until_closed()

    def let_scripts_end(self, ranks: Sequence[int]) -> None:
        self._coordinator.announce(stage="release")
        super().let_scripts_end(ranks)

    def _exit_of(self, rank: int) -> Exit | None:
        self._own.advance()
        plan, report = self._coordinator.plan, self._coordinator.reports[rank]
        if plan.stage != "train" and (cause := plan.gone[rank] or self._coordinator.failure):
            return Exit(1, cause)
        if report.starts != plan.starts[rank]:
            return None
        self.pids[rank] = report.pid
        return None if report.status is None else Exit(report.status, report.cause)

    def _restart(self, rank: int) -> None:
        self._coordinator.announce(starts=tuple(1 + count for count in self.restarts))
