"""Commands for finished runs and for the kernels."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mesh.errors import BadValue
from mesh.peers.cli.options import Json, KeysDir, OneDevice, app
from mesh.peers.cli.output import print_fields
from mesh.peers.client import Client
from mesh.peers.text import printable

Weights = Annotated[str, Option(metavar="NAME", help="Weights that the run kept, such as best.")]
LivePeer = Annotated[
    str | None, Option(metavar="EP", envvar="MESH_TO", help="Ask a live peer, if there is no DIR.")
]


@app.command(epilog="Example: mesh predict runs/spirals examples/spirals_test.csv")
def predict(
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[DIR] INPUT", help="A run's --out, unless --to is given; and examples."),
    ] = None,
    to: Annotated[str | None, Option(metavar="EP", help="Ask a live peer.")] = None,
    device: OneDevice = "cpu",
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Write a table to a .csv or .tsv file; or raw outputs to an .npy or .npz."
        ),
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for each class to the table.")
    ] = False,
    weights: Weights = "weights",
    keys: KeysDir = None,
    as_json: Json = False,
) -> None:
    """Print a line for each example: its class, or its outputs. The cubic needs no INPUT."""
    import numpy as np

    from mesh.peers.cli.predict import predict_live, predict_stored, print_predictions, write_table
    from mesh.peers.cli.stored import stored_model

    given, is_table = paths or [], out is not None and out.suffix.lower() in (".csv", ".tsv")
    if out and not is_table and out.suffix not in (".npy", ".npz"):
        raise BadValue("--out writes a .csv, .tsv, .npy or .npz file, and must be named so")
    if probabilities and not is_table:
        raise BadValue("--probabilities needs --out FILE.csv")
    if out and given and out.exists() and given[-1].exists() and out.samefile(given[-1]):
        raise BadValue(f"--out would replace the examples in {out}; choose another name")
    if to and len(given) <= 1 and weights == "weights":
        predictions = predict_live(Client(to, keys=keys), next(iter(given), None))
    elif not to and 1 <= len(given) <= 2:
        with stored_model(given[0], weights) as model:
            predictions = predict_stored(model, next(iter(given[1:]), None), device)
    else:
        raise BadValue("use `mesh predict DIR INPUT`, or without --weights, `mesh predict --to EP INPUT`")
    if out and is_table:
        write_table(predictions, out, probabilities)
    elif out and out.suffix == ".npz":
        np.savez(out, allow_pickle=False, **predictions.outputs)
    elif out:
        np.save(out, predictions.flat)
    else:
        print_predictions(predictions, as_json)


@app.command(epilog="Example: mesh evaluate runs/spirals examples/spirals_test.csv")
def evaluate(
    folder: Annotated[
        Path | None, Argument(metavar="[DIR]", help="A run's --out, an export, or a peer's --state.")
    ] = None,
    data: Annotated[
        Path | None,
        Argument(metavar="[DATA]", help="Default: the job's test set, or else its validation set."),
    ] = None,
    to: LivePeer = None,
    weights: Weights = "weights",
    device: OneDevice = "cpu",
    keys: KeysDir = None,
    as_json: Json = False,
) -> None:
    """Print a stored model's loss and metrics, or a live peer's loss and accuracy on the test set."""
    if folder:
        from mesh.peers.cli.evaluate import evaluate as measure
        from mesh.peers.cli.evaluate import print_figures
        from mesh.peers.cli.stored import stored_model

        with stored_model(folder, weights) as model:
            print_figures(measure(model, data, device), as_json)
    elif not to or weights != "weights":
        raise BadValue("use `mesh evaluate DIR [DATA]`, or without --weights, `mesh evaluate --to EP`")
    elif figures := Client(to, keys=keys).evaluate():
        print_fields(figures, as_json)
    else:
        raise BadValue("the job has no test set: data.test names one")


class ExportFormat(StrEnum):
    SAFETENSORS = "safetensors"
    PRETRAINED = "pretrained"


@app.command(epilog="Example: mesh export runs/lora --format pretrained --out adapter")
def export(
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    folder: Annotated[
        Path | None, Argument(metavar="[DIR]", help="A run's --out, or a peer's --state.")
    ] = None,
    to: LivePeer = None,
    kind: Annotated[
        ExportFormat,
        Option("--format", case_sensitive=False, help="pretrained is for Transformers and PEFT."),
    ] = ExportFormat.SAFETENSORS,
    weights: Weights = "weights",
    keys: KeysDir = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="How long a transfer may take.")] = 30.0,
) -> None:
    """Save a run's or a live peer's weights, for PyTorch or for `from_pretrained`."""
    if folder:
        from mesh.peers.cli.export import export as write

        write(folder, out, kind is ExportFormat.PRETRAINED, weights)
    elif not to or kind is ExportFormat.PRETRAINED or weights != "weights":
        raise BadValue("use `mesh export DIR`, or without --format and --weights, `mesh export --to EP`")
    elif (out / "weights.safetensors").exists():
        raise BadValue(f"{out} already holds a model; choose another --out")
    else:
        Client(to, keys=keys, timeout=timeout).export(out)


@app.command(epilog="Example: mesh verify runs/spirals")
def verify(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's --out, or a peer's --state.")],
    device: OneDevice = "cpu",
    job: Annotated[
        Path | None, Option(metavar="FILE", help="The job file or the script, if it has moved.")
    ] = None,
    first: Annotated[
        int | None, Option("--from", metavar="STEP", min=0, help="Start from this step's checkpoint.")
    ] = None,
    until: Annotated[int | None, Option(metavar="STEP", min=0, help="Replay no further.")] = None,
    as_json: Json = False,
) -> None:
    """Replay a run, or a range of its steps, and confirm its digests."""
    from mesh.peers.cli.verify import verify as replay

    result = replay(folder, job, device, first, until)
    sentence = "recorded digests: {confirmed} confirmed on {device}; step {step} has {digest}"
    sentence += "" if first is None else ". The state of step {from} was taken on trust"
    print(json.dumps(result) if as_json else sentence.format(**result))


@app.command(epilog="Example: mesh plot runs/spirals")
def plot(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="A run's --out, or a peer's --state.")],
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="A .png, .svg or .pdf file. Default: loss.png or runs.png, in the first DIR."
        ),
    ] = None,
) -> None:
    """Draw the losses and validations of a run, or compare several. They may still be running."""
    from mesh.peers.cli.plot import plot as draw

    draw(folders, out := out or folders[0] / ("runs.png" if folders[1:] else "loss.png"))
    print(printable(f"wrote {out}"))


@app.command(epilog='Example: mesh generate runs/gpt --prompt "The " --tokens 200 --temperature 0.8')
def generate(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of a language model's run.")],
    prompt: Annotated[
        str, Option(metavar="TEXT", help="For a model of token ids, ids with spaces between.")
    ] = "",
    tokens: Annotated[int, Option(min=1, metavar="N", help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, Option(metavar="T", help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int, Option(metavar="K", help="Keep the K likeliest, up to 64. 0 is off.")] = 0,
    top_p: Annotated[
        float, Option(metavar="P", help="Keep the likeliest until their mass is P. 1 is off.")
    ] = 1.0,
    repeat_penalty: Annotated[
        float, Option(metavar="R", help="Above 1, recent tokens become less likely.")
    ] = 1.0,
    repeat_window: Annotated[int, Option(metavar="N", help="How many tokens are recent, up to 64.")] = 64,
    seed: Annotated[int, Option(metavar="N", help="Not 0.")] = 1,
    end_token: Annotated[
        list[int] | None, Option(metavar="ID", help="Stop at this token; up to 4 times. 10 is a newline.")
    ] = None,
    device: OneDevice = "cpu",
    as_json: Json = False,
) -> None:
    """Stream a language model's continuation of a prompt."""
    from mesh.peers.cli.generate import print_continuation
    from mesh.views.inference.sampler import Sampling

    ends = tuple(end_token or ())
    settings = Sampling(temperature, top_k, top_p, repeat_penalty, repeat_window, seed, ends, tokens)
    print_continuation(folder, prompt, settings, device, as_json)


@app.command(epilog="Example: mesh kernels cross_entropy")
def kernels(
    part: Annotated[str, Argument(metavar="[NAME]", help="List only those with this in their name.")] = "",
    arch: Annotated[str, Option(metavar="sm_NN", help="The GPU architecture to compile for.")] = "sm_90",
    as_json: Json = False,
) -> None:
    """List each kernel's manifest, and the identity of its CUDA image. No GPU is needed."""
    from mesh.kernels.catalog import all_variants, describe

    variants = [variant for variant in all_variants() if part.lower() in variant.name]
    if not variants:
        raise BadValue(f"no kernel has {part!r} in its name")
    manifests = describe(variants, arch)
    if as_json:
        print(json.dumps(manifests))
        return
    for manifest in manifests:
        print_fields(manifest, as_json=False)
        print()
