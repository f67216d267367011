"""`mesh export DIR`: a stored run's model, as our own files or as a pretrained model's."""

import shutil
import tempfile
from pathlib import Path

from mesh.errors import BadValue
from mesh.peers.cli.stored import stored_model
from mesh.peers.launch.script import ReaderOrders, read_with_script
from mesh.peers.store.outdir import history_in
from mesh.views.spec.saved import WEIGHTS_FILE


def export(folder: Path, out: Path, as_pretrained: bool, name: str) -> None:
    """`name` is that of the weights."""
    if out.exists() and any(out.iterdir()):
        raise BadValue(f"{out} is not empty; choose another --out")
    (parent := out.absolute().parent).mkdir(parents=True, exist_ok=True)
    with (
        stored_model(folder, name, parent) as model,
        tempfile.TemporaryDirectory(prefix=".mesh-", dir=parent) as scratch,
    ):
        (draft := Path(scratch, "draft")).mkdir()
        if not as_pretrained:
            shutil.copyfile(model.weights, draft / WEIGHTS_FILE)
            shutil.copyfile(model.weights.with_name("model.json"), draft / "model.json")
        elif model.card.script:
            read_with_script(
                history_in(folder), ReaderOrders("pretrained", str(model.weights.absolute()), str(draft))
            )
        elif model.card.model and model.card.model.torch:
            model.module("cpu").save_pretrained(draft)
        else:
            raise BadValue(
                "--format pretrained is for models of Transformers and PEFT, not for a job's layers"
            )
        draft.replace(out)
