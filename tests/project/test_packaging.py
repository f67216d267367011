"""The package installs from a wheel and from git, whole, and runs outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT, undisturbed

FOLDERS = ("mesh", "kernels", "views", "peers")


def sources(package):
    """Of `mesh` or of an installed copy. In the checkout, three of its folders are symbolic links."""
    files = [path for folder in ("", *FOLDERS[1:]) for path in (package / folder).rglob("*")]
    return {path.relative_to(package) for path in files if path.suffix in (".py", ".cu", ".cuh", ".typed")}


@pytest.mark.needs("build")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(source, tmp_path):
    def call(*command, cwd=tmp_path, **options):
        done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    tree, site = tmp_path / "tree", tmp_path / "site"
    for folder in FOLDERS:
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
    written = sources(ROOT / "mesh")
    assert sources(site / "mesh") == written and sum(path.suffix == ".cu" for path in written) > 20
    result = call(site / "bin/mesh", "run", "--steps", "100", "--json", env={"PYTHONPATH": str(site)})
    assert json.loads(result)["digest"] == undisturbed(None, 100, 2)
    assert list(site.rglob("*.nbi")), "the daemons ran another copy"
