"""The project's shape: its layers, its packaging, and its kernels as source."""

import ast
import json
import re
import shutil
import subprocess
import sys

import pytest

import mesh.peers
from tests.support.jobs import ROOT, undisturbed

MAY_IMPORT = {
    "mesh": {"mesh"},
    "kernels": {"kernels"},
    "views": {"mesh", "kernels", "views"},
    "peers": {"mesh", "kernels", "views", "peers"},
}
IMPURE = {"zmq", "socket", "time", "datetime", "threading", "asyncio", "os", "pathlib", "subprocess"}


def imports(folder):
    for path in (ROOT / folder).glob("*.py" if folder == "mesh" else "**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_each_folder_imports_only_those_below_it(folder):
    ours = [names for names in imports(folder) if names[0] == "mesh"]
    assert {next((n for n in names[1:2] if n in MAY_IMPORT), "mesh") for names in ours} <= MAY_IMPORT[folder]
    assert not {names[0] for names in imports(folder)} & {"pickle", "kernels", "views", "peers"}


def test_only_their_own_modules_import_pytorch_and_ray():
    for package, own in (("torch", "views/pytorch/*"), ("ray", "peers/ray_*")):
        for path in (path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")):
            assert path.match(own) or not re.search(rf"^\s*(import|from) {package}\b", path.read_text(), re.M)


def test_the_contract_has_no_sockets_clocks_or_threads():
    assert not {names[0] for names in imports("mesh")} & IMPURE


def test_the_public_names_are_documented():
    page = (ROOT / "docs/client.md").read_text()
    methods = {name for name in vars(mesh.peers.Client) if not name.startswith("_")}
    assert methods == {name for name in vars(mesh.peers.AsyncClient) if not name.startswith("_")}
    assert not [name for name in (*mesh.peers.__all__, *methods) if f"`{name}" not in page]


@pytest.mark.needs("build")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(source, tmp_path):
    def call(*command, cwd=tmp_path, **options):
        done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    tree, site = tmp_path / "tree", tmp_path / "site"
    for folder in MAY_IMPORT:
        shutil.copytree(ROOT / folder, tree / folder, True, shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tree)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", tree)
        (what,) = tree.glob("dist/*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            call(*git, *command, cwd=tree)
        what = f"git+file://{tree}"
    options = "--no-deps", "--no-index", "--no-build-isolation"
    call(sys.executable, "-m", "pip", "install", *options, "--target", site, what)
    shutil.rmtree(tree)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "mesh"}
    shipped, written = (
        {path.relative_to(folder) for path in folder.rglob("*.cu*")}
        for folder in (site / "mesh/kernels", ROOT / "kernels")
    )
    assert shipped == written and len(written) > 30
    result = call(site / "bin/mesh", "run", "--steps", "100", "--json", env={"PYTHONPATH": str(site)})
    assert json.loads(result)["digest"] == undisturbed(None, 100, 2)
    assert list(site.rglob("*.nbi")), "the daemons ran another copy"
