"""Give a program a stored run: replay it from its first step, or load its newest checkpoint."""

from pathlib import Path
from typing import Any

from mesh.core import Replica
from mesh.errors import BadValue, MeshError
from mesh.peers.files import write_atomically
from mesh.peers.fingerprint import difference_from_stored, reader_advice
from mesh.peers.launch.progress import TrainingBar
from mesh.peers.store.history import History
from mesh.snapshot import Snapshot
from mesh.views.spec.saved import WEIGHTS_FILE, model_files, weights_file
from mesh.views.spec.workload import Keeping, Workload

_STEPS_A_REFRESH = 64


def confirm(
    folder: Path, history: History, program: Workload, first: int | None, last: int | None
) -> dict[str, Any]:
    """Replay from the checkpoint of step `first`, or from the start, to the last digest up to `last`.

    Raises MeshError at the first recorded digest that differs.
    """
    if difference := difference_from_stored(program.fingerprint, history.run_identity.facts):
        advice = reader_advice(difference, history.run_identity.job)
        raise BadValue(f"the stored run cannot be replayed here: {difference}{advice}")
    replica, records = Replica(program, history.log), history.digests_between(first, last)
    replica.reset()
    if first is not None and first > replica.step:
        _load(replica, history.checkpoint_at(first))
    # The weights may be of any recorded step, so only a whole replay can check them.
    start, has_weights = replica.step, first is last is None and (folder / WEIGHTS_FILE).exists()
    weights, weights_seen, confirmed = folder / WEIGHTS_FILE, False, None
    with TrainingBar(not replica.stepwise) as bar:
        for record in records:
            while replica.step < record.step and not replica.fault:
                before = replica.step
                replica.run_alone(record.step)
                if before // _STEPS_A_REFRESH != replica.step // _STEPS_A_REFRESH:
                    bar.show({"state": "replaying", "step": replica.step, "end": records[-1].step})
            if (digest := replica.snapshot().digest if replica.has_state else b"") != record.digest:
                since = "" if confirmed is None else f"; step {confirmed} is the last that agrees"
                raise MeshError(
                    f"the first digest that differs is at step {record.step}: "
                    f"the run recorded {record.digest.hex()}, "
                    f"and the replay on {program.backend.name} gives {digest.hex() or replica.fault}{since}"
                )
            confirmed = record.step
            if has_weights and not weights_seen and (serving := program.serving):
                weights_seen = weights.read_bytes() == weights_file(serving.weights())
    if has_weights and not weights_seen:
        raise MeshError(f"every digest agrees, but {weights} is not what the run gave at any recorded step")
    steps = {record.step for record in records}
    return {
        "from": start,
        "step": replica.step,
        "digest": digest.hex(),
        "confirmed": len(steps),
        "device": program.backend.name,
    }


def unpack(history: History, program: Workload, target: Path) -> dict[str, Any]:
    """Write the model of the newest checkpoint."""
    replica, (base, own) = Replica(program, history.log), history.starting_points()
    replica.reset()
    if snapshot := own or base:
        _load(replica, snapshot)
    write_model(program, target)
    return {"step": replica.step, "has_ended": replica.step >= replica.end}


def _load(replica: Replica, snapshot: Snapshot) -> None:
    if replica.has_fixed_size and snapshot.content.size != replica.snapshot().content.size:
        raise BadValue("the run's checkpoint is not of the model that its job builds now")
    replica.load(snapshot)


def write_model(program: Workload, folder: Path) -> None:
    """The files that `Client.export` writes."""
    serving = program.serving
    assert serving
    folder.mkdir(parents=True, exist_ok=True)
    for name in serving.kept if isinstance(serving, Keeping) else ():
        write_kept(program, folder, name)
    files = {"view.bin": bytes(program.page.data)} | model_files(serving.card, serving.weights())
    for name in sorted(files, key=lambda name: name == "model.json"):
        write_atomically(folder / name, files[name])


def write_kept(program: Workload, folder: Path, name: str) -> None:
    assert isinstance(program.serving, Keeping)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / f"{name}.safetensors", weights_file(program.serving.kept_weights(name)))
