"""What must be equal on all peers of a run. Keys and values are stored, so they never change."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence

from mesh.kernels import NUMERICS_VERSION
from mesh.program import Floats
from mesh.schema import changed_fields, plain
from mesh.views.spec.job import Job, ValidationSpec

THREADS_KEY = "--threads"
DEVICE_KEY = "the device kind"
EXAMPLES_KEY = "the content of data.train"
TF32_KEY = "the environment's TF32 setting"
#: Only a job that the first release trained wrongly has this one, and its value says how.
CORRECTED_KEY = "what is corrected"
SCRIPT_KIND = "a PyTorch script"
#: These start the keys of a script's files, which peers must share, but which may be edited before a resume.
SCRIPT_FILE = "the script's file "

#: Stored runs of an earlier release lack these. Each only checks more, so such a run may go on.
LATER_KEYS = (EXAMPLES_KEY, TF32_KEY)


def fingerprint_of(kind: str, *parts: Mapping[str, str]) -> dict[str, str]:
    """A mismatch names the first key that differs, so the broadest come first."""
    head = {"numerics version": str(NUMERICS_VERSION), "job": kind}
    return head | {key: value for part in parts for key, value in part.items()}


def network_fingerprint(
    job: Job, layers: Sequence[object], frozen: Collection[str], weights: Floats | None, data_digest: str
) -> dict[str, str]:
    """`layers` has each one's table, and `weights` are the flat ones that model.weights leads to."""
    model = {f"model.layers[{index}]": json.dumps(table) for index, table in enumerate(layers)}
    if job.model.freeze:
        model["model.freeze"] = str(sorted(frozen))
    if weights is not None:
        model["model.weights"] = hashlib.sha256(weights.data).hexdigest()
    return fingerprint_of("a network", _job_part(job), model, {"data": data_digest})


def pytorch_fingerprint(
    job: Job,
    runtime: Mapping[str, str],
    sources: Mapping[str, str],
    data: str,
    weights: str,
    content: str,
    corrections: Collection[str],
) -> dict[str, str]:
    """`sources` to `content` are digests. Only a data set from a function has the last."""
    model = {"model.torch": job.model.torch} | _source_part(sources)
    model |= {"data": data, "the initial weights": weights}
    if content:
        model[EXAMPLES_KEY] = content
    if job.model.freeze:
        model["model.freeze"] = str(sorted(job.model.freeze))
    if job.data.collate:
        model["data.collate"] = job.data.collate
    corrected = {CORRECTED_KEY: ", and ".join(sorted(set(corrections)))} if corrections else {}
    return fingerprint_of("a PyTorch model", corrected, _job_part(job), runtime, model)


def runtime_part(build: str, device_kind: str, threads: int, tf32: Sequence[str] | None) -> dict[str, str]:
    """What PyTorch's bits depend on. Only a GPU has `tf32`: the environment's overrides."""
    part = {"the PyTorch build": build, DEVICE_KEY: device_kind, THREADS_KEY: str(threads)}
    return part if tf32 is None else part | {TF32_KEY: " ".join(tf32) or "none"}


def exact_part(precision: str) -> dict[str, str]:
    """In exact mode, this stands for PyTorch's build, the device and the threads. New bits raise it."""
    return {"exact mode": f"{precision}, version 1"}


def validation_part(spec: ValidationSpec, every: int, data_digest: str) -> dict[str, str]:
    part = {f"validation.{key}": str(value) for key, value in changed_fields(spec).items()}
    return part | {"validation.every": str(every), "data.validation": data_digest}


def changed_sources(sources: Mapping[str, str], stored: Mapping[str, str]) -> list[str]:
    """The keys of those files that a stored fingerprint has with another digest."""
    return [key for key, digest in _source_part(sources).items() if stored.get(key, digest) != digest]


def _source_part(sources: Mapping[str, str]) -> dict[str, str]:
    return {f"the source of {file}": digest for file, digest in sources.items()}


def _job_part(job: Job) -> dict[str, str]:
    """What decides the bits, by the name that it has in a job file. OP_INIT carries the rest."""
    part = {"seed": job.seed, "batch": job.batch, "model.loss": job.model.loss}
    part |= {f"optimizer.{key}": value for key, value in changed_fields(job.optimizer).items()}
    if job.precision != "fp32":
        part["precision"] = f"{job.precision}, version 1"
    if job.drop_last:
        part["drop_last"] = True
    if job.data.augment:
        part["data.augment"] = json.dumps(plain(job.data.augment))
    if job.model.class_weights:
        part["model.class_weights"] = json.dumps(job.model.class_weights, sort_keys=True)
    if job.decay_steps:
        part["optimizer.decay_steps"] = job.decay_steps
    return {key: str(value) for key, value in part.items()}
