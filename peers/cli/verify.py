"""`mesh verify`: replay a stored run from its first step, and compare every digest that it recorded."""

from pathlib import Path
from typing import Any

from mesh.core import Replica
from mesh.errors import BadValue, MeshError
from mesh.peers.fingerprint import difference_from_stored
from mesh.peers.launch.progress import TrainingBar
from mesh.peers.node.heap import tune_for_training
from mesh.peers.store.history import History
from mesh.peers.store.outdir import history_in
from mesh.schema import parse
from mesh.views.programs import build_program, load_program
from mesh.views.spec.fingerprint import THREADS_KEY
from mesh.views.spec.job import Job
from mesh.views.spec.saved import WEIGHTS_FILE, model_files
from mesh.views.spec.workload import Workload

_STEPS_A_REFRESH = 64


def verify(folder: Path, job: Path | None, device: str) -> dict[str, Any]:
    """`folder` is a run's --out or one peer's --state. Raises MeshError at the first digest that differs."""
    history = history_in(folder)
    if not history.digests:
        raise BadValue(f"the run in {folder} has recorded no digest yet")
    program = _program(history, job, device)
    tune_for_training()
    replica = Replica(program, history.log)
    replica.reset()
    weights, weights_seen, confirmed = folder / WEIGHTS_FILE, False, None
    with TrainingBar() as bar:
        for record in history.digests:
            while replica.step < record.step and not replica.fault:
                before = replica.step
                replica.run_alone(record.step)
                if before // _STEPS_A_REFRESH != replica.step // _STEPS_A_REFRESH:
                    bar.show({"state": "replaying", "step": replica.step, "end": history.digests[-1].step})
            if (digest := replica.snapshot().digest) != record.digest:
                since = "" if confirmed is None else f"; step {confirmed} is the last that agrees"
                raise MeshError(
                    f"the first digest that differs is at step {record.step}: "
                    f"the run recorded {record.digest.hex()}, "
                    f"and the replay on {program.backend.name} gives {digest.hex()}{since}"
                )
            confirmed = record.step
            if weights.exists() and not weights_seen and (serving := program.serving):
                files = model_files(serving.card, serving.weights())
                weights_seen = weights.read_bytes() == files[WEIGHTS_FILE]
    if weights.exists() and not weights_seen:
        raise MeshError(f"every digest agrees, but {weights} is not what the run gave at any recorded step")
    steps = {record.step for record in history.digests}
    return {
        "step": replica.step,
        "digest": digest.hex(),
        "confirmed": len(steps),
        "device": program.backend.name,
    }


def _program(history: History, job: Path | None, device: str) -> Workload:
    identity = history.run_identity
    threads = int(identity.facts.get(THREADS_KEY, 1))
    if job or identity.job is None:
        program = load_program(job, device, threads)
    else:
        program = build_program(parse(Job, identity.job), Path(identity.job_folder), device, threads)
    if difference := difference_from_stored(program.fingerprint, identity.facts):
        raise BadValue(f"the stored run cannot be replayed here: {difference}")
    return program
