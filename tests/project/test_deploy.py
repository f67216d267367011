"""The files of deploy/: each passes its validator, and the commands inside it train a pair on loopback."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from mesh.peers import Client
from tests.support.daemons import environment, eventually, free_port
from tests.support.jobs import ROOT, undisturbed

yaml = pytest.importorskip("yaml")
DEPLOY, BIN = ROOT / "deploy", Path(sys.executable).parent
PATH = os.pathsep.join([str(BIN), str(ROOT / ".venv/node_modules/.bin"), os.environ["PATH"]])
UNIT = "lockstep-mesh@.service"


def instructions(name, kind):
    return re.findall(rf"^{kind} (.*)$", (DEPLOY / name).read_text(), re.M)


def image(name="Containerfile"):
    """Its entry point, its command and our variables."""
    variables = dict(word.split("=") for line in instructions(name, "ENV") for word in line.split())
    entry, command = (json.loads(*instructions(name, kind)) for kind in ("ENTRYPOINT", "CMD"))
    return entry, command, {key: value for key, value in variables.items() if key.startswith("MESH_")}


@pytest.mark.parametrize(
    ("name", "validator", "right", "wrong"),
    [
        ("Containerfile", "dockerfile-utils lint {}", "EXPOSE", "EXPOSED"),
        ("Containerfile.cuda", "dockerfile-utils lint {}", "EXPOSE", "EXPOSED"),
        ("compose.yaml", "docker-compose -f {} config", "restart:", "restarts:"),
        ("kubernetes.yaml", "kubernetes-validate --strict {}", "replicas:", "replica:"),
        (UNIT, "systemd-analyze verify --recursive-errors=no {}", "Restart=", "Restarts="),
    ],
)
def test_each_file_passes_a_validator_that_can_fail(tmp_path, name, validator, right, wrong):
    if not shutil.which(validator.split()[0], path=PATH):
        pytest.skip(f"needs {validator.split()[0]}")
    text = (DEPLOY / name).read_text().replace("/opt/lockstep-mesh/bin", str(BIN))
    for content, is_valid in ((text, True), (text.replace(right, wrong), False)):
        (tmp_path / name).write_text(content)
        done = subprocess.run(
            validator.format(tmp_path / name).split(), capture_output=True, env=environment(PATH=PATH)
        )
        assert (done.returncode == 0) == is_valid, done.stdout + done.stderr


@pytest.mark.parametrize("name", ["Containerfile", "Containerfile.cuda"])
def test_what_an_image_copies_is_enough_to_install(tmp_path, name):
    for *sources, target in map(str.split, instructions(name, "COPY")):
        for source in (ROOT / source for source in sources):
            if source.is_dir():
                shutil.copytree(source, tmp_path / target, True, shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(source, tmp_path / target)
    offline = {"PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_TARGET": "site"}
    options = {"cwd": tmp_path, "check": True, "capture_output": True}
    subprocess.run(instructions(name, "RUN")[0], shell=True, env=environment(PATH=PATH, **offline), **options)
    entry, command, variables = image(name)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    usage = subprocess.run([f"site/bin/{entry[0]}", *command, "--help"], env=env, **options).stdout.decode()
    assert all(variable in usage for variable in variables)


class Hosts:
    """Stands in for an engine: each rank gets a loopback address and folders of its own."""

    def __init__(self, folder):
        self.folder, self.port, self.metrics_port, self.processes = folder, free_port(), free_port(), []

    def endpoint(self, rank):
        return f"tcp://127.0.0.{rank + 2}:{self.port}"

    def popen(self, rank, command, variables=()):
        def moved(text):
            text = re.sub(r"0\.0\.0\.0|127\.0\.0\.1", f"127.0.0.{rank + 2}", text)
            text = re.sub(r"(?:peer|mesh-)(\d)(?:\.mesh)?:", lambda m: f"127.0.0.{int(m[1]) + 2}:", text)
            text = text.replace(":7700", f":{self.port}").replace(":9700", f":{self.metrics_port}")
            text = re.sub(r"(/etc/lockstep-mesh)?/keys", f"{self.folder}/keys", text)
            text = re.sub(r"^(/data|%S)", f"{self.folder}/{rank}", text)
            return text.replace("/opt/lockstep-mesh/bin", str(BIN)).replace("%i", str(rank))

        env = environment(PATH=PATH, **{key: moved(value) for key, value in dict(variables).items()})
        self.processes.append(subprocess.Popen(list(map(moved, command)), env=env))
        return self.processes[-1]

    def train(self, peers):
        """Then stop them as an engine would."""
        clients = [Client(self.endpoint(rank), keys=self.folder / "keys", timeout=60) for rank in range(2)]
        clients[0].init(steps=200)
        for client in clients:
            assert eventually(lambda client=client: client.status()["digest"] == undisturbed(None, 200, 2))
        for peer in peers:
            peer.terminate()
        assert [peer.wait(30) for peer in peers] == [0, 0] and len(list(self.folder.rglob("*200.ckpt"))) == 2


@pytest.fixture
def hosts(tmp_path):
    yield (hosts := Hosts(tmp_path))
    for process in hosts.processes:
        process.kill()
        process.wait()


def test_the_compose_pair(hosts):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    (entry, command, variables) = image()
    for _ in range(2):
        assert hosts.popen(0, services["keygen"]["entrypoint"]).wait() == 0
    settings = [variables | services[f"peer{rank}"]["environment"] for rank in range(2)]
    peers = [hosts.popen(rank, entry + command, settings[rank]) for rank in range(2)]
    assert eventually(
        lambda: hosts.popen(1, services["peer1"]["healthcheck"]["test"][1:], settings[1]).wait() == 0
    )
    hosts.train(peers)


def test_the_kubernetes_pair(hosts):
    (_, group), (entry, _, variables) = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()), image()
    (container,), ranks = group["spec"]["template"]["spec"]["containers"], range(group["spec"]["replicas"])
    settings = [
        variables | {e["name"]: e.get("value", str(rank)) for e in container["env"]} for rank in ranks
    ]
    hosts.popen(0, ["mesh", "keygen", "/keys"]).wait()
    peers = [hosts.popen(rank, entry + container["args"], settings[rank]) for rank in ranks]
    assert eventually(
        lambda: hosts.popen(0, container["readinessProbe"]["exec"]["command"], settings[0]).wait() == 0
    )
    url = f"http://127.0.0.2:{hosts.metrics_port}{container['livenessProbe']['httpGet']['path']}"
    with urllib.request.urlopen(url) as page:
        assert b"mesh_state" in page.read()
    hosts.train(peers)


def test_the_systemd_pair(hosts):
    (command,) = re.findall(r"^ExecStart=(.*)$", (DEPLOY / UNIT).read_text(), re.M)
    hosts.popen(0, ["mesh", "keygen", "/keys"]).wait()
    variables = {"MESH_PEERS": f"{hosts.endpoint(0)},{hosts.endpoint(1)}"}
    hosts.train([hosts.popen(rank, shlex.split(command), variables) for rank in range(2)])


def test_peers_come_back_after_a_reboot_and_find_their_files_untouched():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    assert [service.get("restart") for service in services.values()] == [None, *["unless-stopped"] * 2]
    _, group = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    assert group["spec"]["template"]["spec"]["securityContext"]["fsGroupChangePolicy"] == "OnRootMismatch"
