"""`mesh verify`: replay a stored run from its first step, and compare every digest that it recorded."""

from pathlib import Path
from typing import Any

from mesh.errors import BadValue, MeshError
from mesh.kernels import NUMERICS_VERSION
from mesh.peers.fingerprint import difference_from_stored
from mesh.peers.launch.progress import TrainingBar
from mesh.peers.store.history import History
from mesh.peers.store.outdir import history_in
from mesh.schema import parse
from mesh.state.replica import Replica
from mesh.views.inference.saved import model_files
from mesh.views.programs import THREADS_FACT, Served, build_program, load_program
from mesh.views.spec.job import Job

_STEPS_A_REFRESH = 64


def verify(folder: Path, job: Path | None, device: str) -> dict[str, Any]:
    """`folder` is a run's --out or one peer's --state. Raises MeshError at the first digest that differs."""
    history = history_in(folder)
    if not history.marks:
        raise BadValue(f"the run in {folder} has recorded no digest yet")
    program = _program(history, job, device)
    replica = Replica(program, history.log)
    replica.reset()
    weights, weights_seen, confirmed = folder / "weights.safetensors", False, None
    with TrainingBar() as bar:
        for mark in history.marks:
            while replica.step < mark.step and not replica.fault:
                before = replica.step
                replica.run_alone(mark.step)
                if before // _STEPS_A_REFRESH != replica.step // _STEPS_A_REFRESH:
                    bar.show({"state": "replaying", "step": replica.step, "end": history.marks[-1].step})
            if (digest := replica.snapshot().digest) != mark.digest:
                since = "" if confirmed is None else f"; step {confirmed} is the last that agrees"
                raise MeshError(
                    f"the first digest that differs is at step {mark.step}: "
                    f"the run recorded {mark.digest.hex()}, "
                    f"and the replay on {program.tier.name} gives {digest.hex()}{since}"
                )
            confirmed = mark.step
            if weights.exists() and not weights_seen:
                weights_seen = (
                    weights.read_bytes() == model_files(program.card, program.weights())[weights.name]
                )
    if weights.exists() and not weights_seen:
        raise MeshError(f"every digest agrees, but {weights} is not what the run gave at any recorded step")
    steps = {mark.step for mark in history.marks}
    return {
        "step": replica.step,
        "digest": digest.hex(),
        "confirmed": len(steps),
        "device": program.tier.name,
    }


def _program(history: History, job: Path | None, device: str) -> Served:
    charter = history.charter
    threads = int(charter.facts.get(THREADS_FACT, 1))
    if job or charter.job is None:
        program = load_program(job, device, threads)
    else:
        program = build_program(parse(Job, charter.job), Path(charter.job_folder), device, threads)
    if difference := difference_from_stored(
        {"numerics version": str(NUMERICS_VERSION), **program.facts}, charter.facts
    ):
        raise BadValue(f"the stored run cannot be replayed here: {difference}")
    return program
