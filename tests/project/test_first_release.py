"""A client and the documented programs of the first release work against this code.

tests/stored/1/release.zip is never regenerated. This made it:

    TZ=UTC git archive -9 -o tests/stored/1/release.zip 5c8342f README.md docs examples \\
        mesh/{__init__,errors,limits,log,messages,ops,schema,tree,wire}.py \\
        peers/{__init__,addresses,client,files,keys,logs,text}.py peers/cli 'kernels/*.py' 'kernels/*.cu'
"""

import gzip
import json
import pickle
import re
import runpy
import shlex
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from mesh.kernels.common.counter import uniform
from mesh.ops import UNKNOWN_OP_RESULT, Op
from mesh.views.spec.job import read_job
from tests.project.pages import COMMANDS, blocks, run_scripts, scripts
from tests.support.daemons import environment, eventually, run
from tests.support.jobs import EXAMPLES, ROOT, noise, train_alone, write_job

ARCHIVE = ROOT / "tests/stored/1/release.zip"
with zipfile.ZipFile(ARCHIVE) as _archive:
    PAGES = [name for name in _archive.namelist() if name.endswith(".md")]

# An editable install supplies any module that the archive lacks, so each script checks what it has loaded.
_ONLY_FROM_HERE = """
import os, sys
files = [module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "mesh"]
assert files and all(file.startswith(os.getcwd()) for file in files), files
"""
_CLIENT = """
import asyncio, pickle, sys
import mesh.peers
client = getattr(mesh.peers, sys.argv[1])(sys.argv[2], timeout=60)
answer = [name for name in vars(type(client)) if not name.startswith("_")]
while True:
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
    if not sys.stdin.buffer.peek():
        break
    method, arguments, options = pickle.load(sys.stdin.buffer)
    try:
        answer = getattr(client, method)(*arguments, **options)
        answer = asyncio.run(answer) if sys.argv[1] == "AsyncClient" else answer
    except mesh.peers.Refused as error:
        answer = f"refused: {error}"
"""
_SURFACE = """
import json, sys, typer, typing
sys.modules["cuda"] = None  # so that `mesh kernels` compiles no image
from mesh.peers.cli import app
app(["kernels", "--json"], standalone_mode=False)
def choices(kind):
    return [member.value for member in getattr(kind, "__members__", {}).values()]
print(json.dumps({
    f"{name} {flag if flag.startswith('-') else f'argument {place}'}": {
        "required": p.required,
        "is_flag": getattr(p, "is_flag", False),
        "many": p.multiple or p.nargs < 0,
        "choices": choices(typing.get_type_hints(command.callback).get(p.name)),
    }
    for name, command in typer.main.get_command(app).commands.items()
    for place, p in enumerate(sorted(command.params, key=lambda p: p.opts[0].startswith("-")))
    for flag in p.opts + p.secondary_opts
}))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder)
    for name in ("kernels", "peers"):
        (folder / name).rename(folder / "mesh" / name)
    return folder


def python_in(folder, script, *arguments):
    command = sys.executable, "-c", script + _ONLY_FROM_HERE, *arguments
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=environment(PYTHONPATH=str(folder)), **pipes)


class OldClient:
    """Passes each call to the old client, in its own process."""

    def __init__(self, process):
        self._process, self.uncalled = process, set(pickle.load(process.stdout))

    def __getattr__(self, method):
        def call(*arguments, **options):
            self.uncalled.discard(method)
            pickle.dump((method, arguments, options), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)

        return call


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
def test_the_old_client_drives_a_pair_through_every_method(release, kind, make_group, job, tmp_path):
    alone = train_alone(job, 150, rates=[(39, 0.02), (135, 0.25)], first_step=7)
    model, inputs = alone.program.serving, noise(5, 6, 7)
    group = make_group(2, job)
    with python_in(release, _CLIENT, kind, group.endpoints[0]) as process:
        old = OldClient(process)
        assert old.task().startswith("refused: ") and old.op(99) == UNKNOWN_OP_RESULT
        assert old.init(steps=1000, shards=5, paused=True, first_step=7) is None
        assert old.set_lr(0.02, at_step=39) == 39
        assert (old.task(), old.op(int(Op.TASK))) == (64, 64)
        assert old.set_lr(0.25, at_step=135) == 135
        assert old.resume(until=157) is None
        assert eventually(lambda: old.status(digest=False)["step"] == 157) and old.pause() == 157

        status = old.status(losses=True)
        assert status["digest"] == alone.snapshot().digest.hex() == group.agree("paused")["digest"]
        assert (status["lr"], status["end"], status["members"]) == (0.25, 1007, [0, 1]) and status["losses"]
        assert documented_status_fields(release) <= status.keys()
        page = old.dump()
        assert len(page) == 4096 and page == group[0].dump()
        assert old.evaluate() == model.evaluate() and old.statistics() == model.statistics()
        assert old.predict(inputs).tobytes() == model.predict(inputs).tobytes()

        out = tmp_path / "export"
        assert old.export(str(out)) is None
        saved, weights = load_file(out / "weights.safetensors"), model.weights()
        assert {k: w.tobytes() for k, w in saved.items()} == {k: w.tobytes() for k, w in weights.items()}
        assert (out / "view.bin").read_bytes() == page
        card = json.loads((out / "model.json").read_text())
        assert json.loads(json.dumps(old.describe())) == card and card["features"]["shape"] == [7]

        group.kill(1)
        assert old.evict(1) is None and old.status()["members"] == [0]
        assert old.stop() is None and group.exit_status(0) == 0
        assert not old.uncalled
    assert process.returncode == 0


def documented_status_fields(release):
    table = (release / "docs/commands.md").read_text().partition("## Status")[2]
    return {name for cell in re.findall(r"^\| (`.*?) \|", table, re.M) for name in cell.split("`")[1::2]}


def test_the_old_python_examples_run(release, make_group):
    group, names = make_group(1), {}
    (code,) = blocks(release / "docs/client.md", "python")
    exec(code.replace("tcp://127.0.0.1:7700", group.endpoints[0]), {})
    assert group[0].status()["step"] == 64
    exec("\n".join(blocks(release / "docs/api.md", "python")), names)
    assert names["sampler"].stopped and names["db"].shape == (2,)


def test_the_old_denoiser_prepares_its_data_and_draws_a_run(release, tmp_path, monkeypatch):
    from PIL import Image

    program = runpy.run_path(release / "examples/denoiser.py")
    program["prepare"].__globals__["FASHION"] = tmp_path
    images = (np.arange(12 * 28 * 28) % 251).astype(np.uint8).reshape(12, 28, 28, 1)
    for source in ("train", "t10k"):
        content = struct.pack(">4I", 0x803, 12, 28, 28) + images.tobytes()
        (tmp_path / f"{source}-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    program["prepare"](tmp_path)
    clean = images / np.float32(255)
    with np.load(tmp_path / "denoiser_test.npz") as data:
        noisy = data["x"]
        assert data["y"].tobytes() == clean.tobytes()
    assert noisy.tobytes() == (clean + uniform(2, clean.size, 0.5).reshape(clean.shape)).tobytes()

    layers = [{"type": "flatten"}, {"type": "dense", "units": 784}]
    job = write_job(tmp_path / "job", layers, "mse", noisy, clean.reshape(12, -1), batch=4, shards=1)
    run(job, "--steps", 0, "--peers", 1, "--out", tmp_path / "run")
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    program["picture"](tmp_path, tmp_path / "run", tmp_path / "picture.png")
    with Image.open(tmp_path / "picture.png") as picture:
        assert picture.size == (3 * 12 * 28, 3 * 3 * 28)


def test_the_old_jobs_are_read(release):
    jobs = [read_job(path) for path in release.glob("examples/*.toml")]
    assert len(jobs) == 6 and all(job.model.layers or job.model.torch for job in jobs)


def test_the_old_pages_commands_parse(release, monkeypatch):
    monkeypatch.setenv("MESH_TO", "tcp://127.0.0.1:7700")  # as in the containers of clusters.md
    texts = [text for page in PAGES for kind in ("sh", "console") for text in blocks(release / page, kind)]
    lines = re.findall(r"\bmesh ([a-z].*?)(?: &)?$", "".join(texts), re.M)
    assert len(lines) > 25
    for name, *arguments in map(shlex.split, lines):
        COMMANDS[name].make_context(name, arguments)


def test_the_old_pages_commands_run_unless_todays_pages_run_the_same(release, tmp_path):
    def content(path):
        return path.exists() and path.read_bytes()

    edited = [
        path.stem for path in release.glob("examples/*.*") if content(path) != content(EXAMPLES / path.name)
    ]
    pages = [page for page in PAGES if scripts(release / page)]
    assert len(pages) == 6
    for page in pages:
        old, new = scripts(release / page), scripts(ROOT / page) if (ROOT / page).exists() else []
        if not set(old) <= set(new) or any(stem in "".join(old) for stem in edited):
            done = run_scripts(release / page, release / "examples", tmp_path / page)
            assert done.returncode == 0 and done.stdout, f"{page}: {done.stderr}"


@pytest.fixture(scope="module")
def surfaces(release):
    """Pairs of the old and the new: the kernels' manifests, and every command's arguments and flags."""
    processes = [python_in(folder, _SURFACE) for folder in (release, ROOT)]
    outputs = [map(json.loads, process.communicate()[0].splitlines()) for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    return dict(zip(("kernels", "flags"), zip(*outputs, strict=True), strict=True))


def test_every_old_kernel_keeps_its_manifest(surfaces):
    def pinned(manifest):
        kept = [manifest[key] for key in ("constants", "grid", "reads", "writes")]
        return list(manifest["arguments"].items()), *kept

    old, new = ({manifest["name"]: pinned(manifest) for manifest in side} for side in surfaces["kernels"])
    assert len(old) > 100 and {name: new.get(name) for name in old} == old


def test_every_old_argument_and_flag_is_still_taken(surfaces):
    old, new = surfaces["flags"]
    assert len(old) > 100 and old["peer --link"]["choices"] and not old.keys() - new.keys()
    for name, was in old.items():
        now = new[name]
        assert now["is_flag"] == was["is_flag"], name
        # A second value was refused for an argument, but it replaced an option's first.
        assert now["many"] == was["many"] or (now["many"] and " argument " in name), name
        assert now["required"] <= was["required"], name
        assert not now["choices"] or set() < set(was["choices"]) <= set(now["choices"]), name
    commands = {name.split()[0] for name in old}
    assert not [name for name in new.keys() - old if new[name]["required"] and name.split()[0] in commands]
