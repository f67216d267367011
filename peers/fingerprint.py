"""Compare what two parties must have in common."""

import hashlib
import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from mesh.views.spec.fingerprint import CORRECTED_KEY, LATER_KEYS, SCRIPT_FILE

FOUNDERS_KEY = "the number of peers"
_SHOWN_CHARACTERS = 150


def arguments_part(arguments: Iterable[str]) -> dict[str, str]:
    """An argument that changes only one peer's loss would change all weights, and pass every audit."""
    # torch.distributed.launch gives each task its own.
    line = shlex.join(word for word in arguments if not word.startswith(("--local-rank=", "--local_rank=")))
    if len(line) > _SHOWN_CHARACTERS or not line.isprintable():
        line = f"{line[:_SHOWN_CHARACTERS]!a}, {hashlib.sha256(os.fsencode(line)).hexdigest()[:32]}"
    return {"the script's command line": line} if line else {}


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """The first field that differs, in words; empty if none does."""
    for field in {**ours, **theirs}:
        if ours.get(field) != theirs.get(field):
            here, there = (each.get(field, "the default")[:200] for each in (ours, theirs))
            return f"{field[:100]} differs: {here} here, {there} there"
    return ""


def difference_from_stored(ours: Mapping[str, str], stored: Mapping[str, str]) -> str:
    """As `first_difference`, but the stored run may be from a release that recorded fewer keys."""
    if CORRECTED_KEY in ours and CORRECTED_KEY not in stored and ours["job"] == stored.get("job"):
        return f"the release that stored it trained this job wrongly, as {ours[CORRECTED_KEY]}"
    comparable = {field: value for field, value in ours.items() if field in stored or field not in LATER_KEYS}
    here, there = (
        {k: v for k, v in each.items() if not k.startswith(SCRIPT_FILE)} for each in (comparable, stored)
    )
    return first_difference(here, there)


def reader_advice(difference: str, job: Mapping[str, Any] | None) -> str:
    """The end of a message about that difference from a stored run of that job."""
    is_of_table = difference.startswith("data differs") and job and job.get("data", {}).get("label")
    return ". If the table is unchanged, the first release misread it: set data.reader = 1" * bool(
        is_of_table
    )
