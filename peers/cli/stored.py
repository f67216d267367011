"""Find the model and the weights in a run's --out, in an export, or in a peer's --state."""

import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mesh.errors import BadValue
from mesh.limits import KEPT_NAME
from mesh.peers.store.history import History, read_history
from mesh.peers.store.ledger import LEDGER_NAME
from mesh.peers.store.outdir import history_in, state_folders
from mesh.schema import suggest
from mesh.views.spec.card import Card
from mesh.views.spec.saved import Origin, read_card, read_weights

if TYPE_CHECKING:
    from mesh.views.pytorch.job.saved import SavedModule


class StoredModel(NamedTuple):
    #: As the user gave it.
    folder: Path
    card: Card
    #: model.json lies beside this file.
    weights: Path

    @property
    def history(self) -> History | None:
        """An export has none."""
        return read_history([self.folder, *state_folders(self.folder)])

    def module(self, device: str) -> "SavedModule":
        """The run says where the code of its PyTorch model is."""
        from mesh.views.pytorch.job.saved import SavedModule

        card = self.card
        assert card.model
        if (history := self.history) is None:
            raise BadValue(
                f"{self.folder} does not say where {card.model.torch} is; use load_state_dict, or --to"
            )
        identity = history.run_identity
        origin = Origin(Path(identity.job_folder), identity.facts, identity.facts.get("data.collate", ""))
        return SavedModule(
            card.model, card.features, read_weights(self.weights), device, origin, card.precision
        )


@contextmanager
def stored_model(folder: Path, name: str, beside: Path | None = None) -> Iterator[StoredModel]:
    """`name` is that of the weights. A run that was stopped before its end gives its newest checkpoint,
    which is unpacked inside the folder `beside`, or else among the temporary files."""
    with tempfile.TemporaryDirectory(prefix=".mesh-", dir=beside) as scratch:
        source = folder
        if not (folder / "model.json").exists() and (
            (folder / LEDGER_NAME).exists() or state_folders(folder)
        ):
            _unpack(folder, source := Path(scratch))
        card, weights = read_card(source), source / f"{name}.safetensors"
        if not (re.fullmatch(KEPT_NAME, name) and weights.exists()):
            known = [path.stem for path in source.glob("*.safetensors")]
            raise BadValue(f"{folder} has no weights called {name!r}; {suggest(name, known)}")
        yield StoredModel(folder, card, weights)


def _unpack(folder: Path, target: Path) -> None:
    from mesh.peers.cli.verify import stored_program
    from mesh.peers.launch.replay import unpack
    from mesh.peers.launch.script import ReaderOrders, has_script, read_with_script

    history = history_in(folder)
    history.warn_if_left_behind()
    if has_script(history):
        result = read_with_script(history, ReaderOrders("unpack", str(folder.absolute()), str(target)))
    else:
        result = unpack(history, stored_program(history, None, "cpu", only_reads=True), target)
    if not result["has_ended"]:
        words = "the run has not ended; its newest checkpoint is of step %d"
        logging.getLogger("mesh").info(words, result["step"])
