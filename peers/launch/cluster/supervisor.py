"""Start and stop one task's daemon, as the plan says."""

import os
import time
from contextlib import suppress
from functools import partial

from mesh.peers.launch.child import Child
from mesh.peers.launch.cluster.rendezvous import TICK_S, Rendezvous
from mesh.peers.launch.launcher import MOST_THREADS, Launch
from mesh.peers.logs import relay

# If all tasks were told to stop, task 0 gets this long to begin stopping the group at one step.
_JOINT_STOP_S = 2.0


class Supervisor:
    def __init__(self, launch: Launch, rendezvous: Rendezvous) -> None:
        self._launch, self._rendezvous, self._rank = launch, rendezvous, rendezvous.task.rank
        self._child: Child | None = None
        self._is_released = False

    def follow(self) -> None:
        """A worker's whole part. Raises MeshError unless the run succeeds."""
        rendezvous = self._rendezvous
        try:
            while rendezvous.plan.stage != "close" and not rendezvous.failure:
                self.advance()
                time.sleep(TICK_S)
            if rendezvous.is_orphaned:
                self._await_joint_stop()
        except (KeyboardInterrupt, SystemExit):
            self._await_joint_stop()
            raise
        finally:
            self.close()
        rendezvous.wait(lambda: rendezvous.plan.outcome == "")

    def advance(self) -> None:
        """Do what the plan says, and report on the daemon."""
        plan, report = self._rendezvous.plan, self._rendezvous.report
        if plan.stage == "train" and plan.starts[self._rank] > report.starts:
            self._child = self._start()
            self._rendezvous.tell(starts=plan.starts[self._rank], pid=self._child.pid, status=None)
        elif self._child and report.status is None:
            if plan.stage != "train" and not self._is_released:
                self._is_released = True
                self._child.release()
            if end := self._child.poll():
                self._rendezvous.tell(status=end.status, cause=end.cause)

    def close(self) -> None:
        if self._child:
            try:
                self._child.release()
                self._child.wait()
            finally:
                self._child.kill()
        self._rendezvous.tell(is_closed=True)

    def _await_joint_stop(self) -> None:
        """A peer that left by itself would cost the steps since the last audit."""
        rendezvous, deadline_s = self._rendezvous, time.monotonic() + _JOINT_STOP_S
        with suppress(KeyboardInterrupt):
            while self._child and self._child.is_running() and rendezvous.plan.stage == "train":
                if time.monotonic() > deadline_s and not (
                    rendezvous.plan.is_stopping and rendezvous.is_in_touch
                ):
                    return
                time.sleep(TICK_S)

    def _start(self) -> Child:
        launch, rank, task = self._launch, self._rank, self._rendezvous.task
        cores = len(os.sched_getaffinity(0))
        share = min(task.cores or max(1, cores // task.local_size), cores, MOST_THREADS)
        arguments = [
            *launch.arguments_at(rank, self._rendezvous.plan.endpoints, launch.threads or share),
            f"--state={launch.folders[rank]}",
            f"--keys={self._rendezvous.folder}",
        ]
        variables = launch.variables.get(rank, {})
        say = partial(relay, rank, describes_data=rank == 0)
        return Child(arguments, launch.job, say, (), launch.script, variables)
