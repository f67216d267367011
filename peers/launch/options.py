"""The options of `mesh run`, and what they make each rank run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mesh.errors import BadValue
from mesh.peers.launch.cards import card_variables
from mesh.peers.launch.child import ScriptRun
from mesh.peers.launch.cluster.rendezvous import Cluster
from mesh.peers.launch.launcher import Launch
from mesh.peers.launch.script import is_script, require_file
from mesh.views.spec.job import Job, read_job, read_job_text
from mesh.views.spec.overrides import override


@dataclass(frozen=True)
class RunOptions:
    job: Path | None
    #: One for each peer.
    devices: Sequence[str]
    #: For each CPU peer; None for the launcher's choice.
    threads: int | None = None
    steps: int | None = None
    shards: int | None = None
    out: Path | None = None
    #: The first of consecutive TCP ports.
    port: int | None = None
    restarts: int = 3
    #: The address of a Ray cluster, if the daemons are to run there.
    ray: str | None = None
    #: More arguments for a rank's `mesh peer`.
    peer_arguments: Callable[[int], Sequence[str]] = lambda _rank: ()
    shows_bar: bool = True
    #: As the daemons have them.
    covers: bool = False
    timeout_s: float = 5.0
    #: If `job` is a script.
    script: ScriptRun | None = None
    #: KEY=VALUE, for keys of the job file.
    settings: Sequence[str] = ()
    tensorboard: Path | None = None
    #: If this process is one of a cluster's tasks, each of which is a peer.
    cluster: Cluster | None = None

    def read_job(self) -> tuple[Job | None, bytes]:
        """A job file's job and text, with the settings applied."""
        if self.settings and (not self.job or is_script(self.job)):
            raise BadValue("--set is for the keys of a job file; a script's own arguments go after --")
        if self.job and is_script(self.job):
            require_file(self.job)
            if self.ray:
                raise BadValue("--ray runs job files; start a script's peers with `mesh peer` on each host")
        elif self.job:
            text = override(self.job, read_job_text(self.job), self.settings)
            return read_job(self.job, text), text
        return None, b""

    def card_variables(self) -> dict[int, dict[str, str]]:
        """For the ranks that this process starts itself."""
        if self.ray:
            if named := next((device for device in self.devices if ":" in device), None):
                raise BadValue(f"Ray chooses each peer's card, so --device must say cuda, and not {named}")
            return {}
        if self.cluster:
            task = self.cluster.task
            return {task.rank: card_variables([self.devices[task.rank]] * (task.local_rank + 1))[-1]}
        return dict(enumerate(card_variables(self.devices)))

    def launch(
        self,
        job: Job | None,
        text: bytes,
        generation: Path,
        scratch: Path,
        shards: int | None,
        variables: Mapping[int, Mapping[str, str]],
    ) -> Launch:
        """`generation` holds the state folders, and `shards` are the run's, if they are not the job's."""
        ranks, common = range(len(self.devices)), [str(self.job.absolute())] if self.job else []
        if self.script:
            common += [f"--scratch={scratch}", *([f"--run-out={self.out.absolute()}"] if self.out else [])]
        elif job and job.model.torch and shards:
            # A PyTorch model is tried on loading, with the shards that it will have.
            common.append(f"--run-shards={shards}")
        return Launch(
            self.devices,
            # PyTorch's bits depend on its threads, which must so not depend on the number of peers.
            self.threads or (1 if job and job.model.torch else None),
            [[*common, *self.peer_arguments(rank)] for rank in ranks],
            [generation / str(rank) for rank in ranks],
            self.port,
            self.restarts,
            scratch,
            text,
            self.covers,
            self.script,
            variables,
        )
