"""The docs' commands run as written, their links lead somewhere, and every --help has an example."""

import inspect
import re
import shlex
import subprocess
import sys

import pytest

import mesh.peers
from tests.project.pages import COMMANDS, blocks, run_scripts, scripts
from tests.support.daemons import free_port
from tests.support.jobs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if scripts(page)], ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path):
    done = run_scripts(page, ROOT / "examples", tmp_path)
    assert done.returncode == 0 and done.stdout, done.stderr


def test_the_client_example_runs(make_group):
    (code,) = blocks(ROOT / "docs/client.md", "python")
    group = make_group(1)
    exec(code.replace("tcp://127.0.0.1:7700", group.endpoints[0]), {})
    assert group[0].status()["step"] == 64


@pytest.mark.needs("torch")
def test_the_ddp_script_runs_and_its_port_is_the_example(tmp_path):
    before, after = blocks(ROOT / "docs/ddp.md", "python")
    assert (ROOT / "examples/loop.py").read_text().endswith(after)
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    place |= {"RANK": "0", "WORLD_SIZE": "1", "CUDA_VISIBLE_DEVICES": ""}
    # Gloo's threads outlive destroy_process_group, and abort if they free a tensor as Python shuts down.
    script = before + "os._exit(0)"
    printed = subprocess.check_output([sys.executable, "-u", "-c", script], cwd=tmp_path, env=place)
    assert float(printed.partition(b"epoch 3: loss ")[2]) < 0.3


@pytest.mark.needs("torch")
def test_the_exact_example_prints_what_it_says(capsys):
    code, _ = blocks(ROOT / "docs/exact.md", "python")
    exec(code, {})
    assert code.endswith(f"# always {capsys.readouterr().out}")


@pytest.mark.needs("torch")
def test_every_public_name_of_a_loop_is_documented():
    import mesh.torch

    page, step = (
        "".join((ROOT / f"docs/{name}.md").read_text() for name in ("loop", "exact")),
        vars(mesh.torch.Step),
    )
    names = [*mesh.torch.__all__, *inspect.signature(mesh.torch.join).parameters]
    names += [f"step.{name}" for name in step if not name.startswith("_")]
    assert not [name for name in names if f"`{name}" not in page]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / name if name else page).read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    folders = "mesh|kernels|views|peers|tests|bench|deploy|docs"
    for path in re.findall(rf"`((?:{folders})/[\w./]*)`", page.read_text()):
        assert (ROOT / path).exists(), path


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_documented_and_has_an_example_that_parses(name):
    program, command, *arguments = shlex.split(COMMANDS[name].epilog.removeprefix("Example: "))
    assert (program, command) == ("mesh", name) and f"`{name}" in (ROOT / "docs/commands.md").read_text()
    COMMANDS[name].make_context(name, arguments)


def test_the_public_names_are_documented():
    page = (ROOT / "docs/client.md").read_text()
    methods = {name for name in vars(mesh.peers.Client) if not name.startswith("_")}
    assert methods == {name for name in vars(mesh.peers.AsyncClient) if not name.startswith("_")}
    assert not [name for name in (*mesh.peers.__all__, *methods) if f"`{name}" not in page]
