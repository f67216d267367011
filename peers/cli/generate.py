"""`mesh generate`: stream a finished language model's continuation of a prompt."""

import codecs
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from mesh.errors import BadValue
from mesh.peers.text import printable_lines
from mesh.views.inference.sampler import Sampling
from mesh.views.inference.saved import SavedNetwork
from mesh.views.programs import load_model
from mesh.views.spec.saved import WEIGHTS_FILE, read_card


def print_continuation(folder: Path, prompt: str, settings: Sampling, device: str, as_json: bool) -> None:
    card = read_card(folder)
    if card.model is None or card.features.tokens == "none":
        raise BadValue(f"{folder} holds no language model: its job has no data.context. Try `mesh predict`")
    if card.model.torch:
        raise BadValue("`mesh generate` needs a model of layers; load a PyTorch model with load_state_dict")
    is_text, model = card.features.tokens == "bytes", load_model(folder / WEIGHTS_FILE, card, device)
    assert isinstance(model, SavedNetwork)
    batches = model.generate(os.fsencode(prompt) if is_text else _ids(prompt), settings)
    if as_json:
        tokens = [token for batch in batches for token in batch]
        text = "".join(_text([tokens], settings.end_tokens)) if is_text else None
        print(json.dumps({"tokens": tokens, "text": text}))
        return
    if is_text:
        pieces = _text(batches, settings.end_tokens)
    else:
        pieces = (
            f" {token}" if place else str(token) for place, token in enumerate(t for b in batches for t in b)
        )
    for piece in pieces:
        sys.stdout.write(printable_lines(piece))
        sys.stdout.flush()
    print()


def _text(batches: Iterator[list[int]] | list[list[int]], ends: Sequence[int]) -> Iterator[str]:
    """A character may span batches. An end token is not part of the text."""
    chunks = (bytes(token for token in batch if token not in ends) for batch in batches)
    return codecs.iterdecode(chunks, "utf-8", "replace")


def _ids(prompt: str) -> list[int]:
    try:
        return [int(word) for word in prompt.replace(",", " ").split()]
    except ValueError as error:
        raise BadValue(
            'this model was trained on token ids, so give the prompt as ids, such as "17 4 250"'
        ) from error
