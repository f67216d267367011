"""The docs' commands run as written, their links lead somewhere, and every --help has an example."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from mesh.peers.cli import app
from tests.support.daemons import environment, free_port
from tests.support.jobs import EXAMPLES, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS = {"pytorch.md": "torch", "watching.md": "pandas"}
COMMANDS = typer.main.get_command(app).commands


def scripts(page):
    """Those that start with `make` set the project up, and are what runs this test."""
    return [
        text for text in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S) if not text.startswith("make")
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if scripts(page)], ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path):
    pytest.importorskip(NEEDS.get(page.name, "mesh"))
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").touch()
    ports = {"7700": str(free_port()), "7701": str(free_port())}
    script = re.sub("770[01]", lambda match: ports[match[0]], "".join(scripts(page)))
    env = environment(PATH=f"{Path(sys.executable).parent}:/usr/bin:/bin")
    cleanup = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n"
    done = subprocess.run(
        ["bash", "-ec", cleanup + script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout, done.stderr


def test_the_client_example_runs(make_group):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.S)
    group = make_group(1)
    exec(code.replace("tcp://127.0.0.1:7700", group.endpoints[0]), {})
    assert group[0].status()["step"] == 64


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / name if name else page).read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for path in re.findall(r"`((?:mesh|kernels|views|peers|tests|bench|deploy)/[\w./]*)`", page.read_text()):
        assert (ROOT / path).exists(), path


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_documented_and_has_an_example_that_parses(name):
    program, command, *arguments = shlex.split(COMMANDS[name].epilog.removeprefix("Example: "))
    assert (program, command) == ("mesh", name) and f"`{name}" in (ROOT / "docs/commands.md").read_text()
    COMMANDS[name].make_context(name, arguments)
