"""`mesh export DIR`: a stored run's model, as our own files or as a pretrained model's."""

import logging
import re
import shutil
import tempfile
from pathlib import Path

from mesh.errors import BadValue
from mesh.limits import KEPT_NAME
from mesh.peers.cli.predict import saved_module
from mesh.peers.cli.verify import stored_program
from mesh.peers.launch.replay import unpack
from mesh.peers.launch.script import ReaderOrders, has_script, read_with_script
from mesh.peers.store.outdir import history_in
from mesh.schema import suggest
from mesh.views.spec.saved import WEIGHTS_FILE, read_card


def export(folder: Path, out: Path, as_pretrained: bool, name: str) -> None:
    """`name` is that of the weights. A run that was stopped before its end gives its newest checkpoint."""
    if out.exists() and any(out.iterdir()):
        raise BadValue(f"{out} is not empty; choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mesh-", dir=out.absolute().parent) as scratch:
        source, draft = folder, Path(scratch, "draft")
        if not (folder / "model.json").exists():
            _unpack(folder, source := Path(scratch, "checkpoint"))
        card, weights = read_card(source), source / f"{name}.safetensors"
        if not (re.fullmatch(KEPT_NAME, name) and weights.exists()):
            known = [path.stem for path in source.glob("*.safetensors")]
            raise BadValue(f"{folder} has no weights called {name!r}; {suggest(name, known)}")
        draft.mkdir()
        if not as_pretrained:
            shutil.copyfile(weights, draft / WEIGHTS_FILE)
            shutil.copyfile(source / "model.json", draft / "model.json")
        elif card.script:
            read_with_script(
                history_in(folder), ReaderOrders("pretrained", str(weights.absolute()), str(draft))
            )
        elif card.model and card.model.torch:
            saved_module(folder, card, weights, "cpu").save_pretrained(draft)
        else:
            raise BadValue(
                "--format pretrained is for models of Transformers and PEFT, not for a job's layers"
            )
        draft.replace(out)


def _unpack(folder: Path, target: Path) -> None:
    history = history_in(folder)
    if has_script(history):
        result = read_with_script(history, ReaderOrders("unpack", str(folder.absolute()), str(target)))
    else:
        result = unpack(history, stored_program(history, None, "cpu", only_reads=True), target)
    logging.getLogger("mesh").info(
        "the run has not ended; its newest checkpoint is of step %d", result["step"]
    )
