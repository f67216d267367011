"""A real Slurm of two nodes, each a network namespace. All of its files are in one folder."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.daemons import PATIENCE_S, environment, eventually
from tests.support.hosts import hosts

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=node1(10.78.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=node1 NodeAddr=10.78.0.1 CPUs=4
NodeName=node2 NodeAddr=10.78.0.2 CPUs=4
PartitionName=all Nodes=node1,node2 Default=YES
"""


class Slurm:
    def __init__(self, folder, nodes, cwd):
        self.nodes, self.cwd = nodes, cwd
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.variables = environment(SLURM_CONF=str(folder / "slurm.conf"), PATH=path)

    def __call__(self, *command, check=True):
        """Run a command on the first node, and return its output."""
        options = {"env": self.variables, "cwd": self.cwd, "text": True, "stdin": subprocess.DEVNULL}
        line = *self.nodes[0].prefix, *map(str, command)
        done = subprocess.run(line, capture_output=True, timeout=5 * PATIENCE_S, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def field(self, job, name):
        return self("scontrol", "show", "job", job).partition(f" {name}=")[2].split()[0]


@contextmanager
def slurm(cwd):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs Slurm: apt-get install slurmctld slurmd slurm-client munge")
    daemons = []
    # Short, because a socket's path is limited to about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        with hosts(2) as nodes:
            for node in nodes:
                node.add_dead_end("docker0", "172.17.0.1/16")
            nodes[0].connect(nodes[1], "cable", "10.78.0.1/24", "10.78.0.2/24")
            cluster = Slurm(folder := Path(name), nodes, cwd)
            (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
            # Nothing here uses control groups, but the plugin for their second version would look for them.
            (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
            (folder / "munge.key").write_bytes(os.urandom(64))
            (folder / "munge.key").chmod(0o600)

            def start(number, command):
                named = "unshare", "--uts", "sh", "-c", f"hostname node{number} && exec {command}"
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                daemons.append(
                    subprocess.Popen([*nodes[number - 1].prefix, *named], env=cluster.variables, **quiet)
                )

            files = " ".join(f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
            start(1, f"munged --foreground --force --socket={folder}/munge.socket {files}")
            eventually((folder / "munge.socket").exists)
            start(1, "slurmctld -D")
            for number in (1, 2):
                start(number, f"slurmd -D -N node{number}")
            eventually(lambda: cluster("sinfo", "-hN", "-o%T", check=False).split() == ["idle"] * 2)
            yield cluster
        for daemon in daemons:
            daemon.wait()
