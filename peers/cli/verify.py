"""`mesh verify`: replay a stored run, or a range of its steps, and compare every digest that it recorded."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mesh.errors import BadValue
from mesh.peers.launch.launcher import share_cores
from mesh.peers.launch.replay import confirm
from mesh.peers.launch.script import ReaderOrders, has_script, read_with_script
from mesh.peers.node.heap import tune_for_training
from mesh.peers.store.history import History
from mesh.peers.store.outdir import history_in
from mesh.schema import parse
from mesh.views.programs import build_program, load_program
from mesh.views.spec.fingerprint import THREADS_KEY
from mesh.views.spec.job import Job
from mesh.views.spec.workload import Workload


def verify(
    folder: Path, job: Path | None, device: str, first: int | None = None, last: int | None = None
) -> dict[str, Any]:
    """`folder` is a run's --out or one peer's --state. Raises MeshError at the first digest that differs."""
    history = history_in(folder)
    if not history.digests:
        raise BadValue(f"the run in {folder} has recorded no digest yet")
    # Before the job is loaded, which may take minutes.
    history.digests_between(first, last)
    if has_script(history):
        return read_with_script(
            history, ReaderOrders("verify", str(folder.absolute()), first=first, last=last), job, device
        )
    program = stored_program(history, job, device)
    tune_for_training()
    return confirm(folder, history, program, first, last)


def stored_program(history: History, job: Path | None, device: str, only_reads: bool = False) -> Workload:
    identity, shards = history.run_identity, history.log.init.shards
    # Where the run recorded its threads, they are part of its bits.
    threads = int(identity.facts.get(THREADS_KEY) or share_cores(["cpu"], None)[0])
    if job or identity.job is None:
        return load_program(job, device, threads, shards=shards)
    stored = replace(parse(Job, identity.job), shards=shards)
    return build_program(
        stored, Path(identity.job_folder), device, threads, identity.facts if only_reads else None
    )
