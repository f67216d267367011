"""The `mesh` command. Each command imports what it needs, so that control commands start quickly.

Imports: peers.node, peers.launch, views.programs, kernels.catalog.
"""

import errno
import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer
import zmq
from typer import Option

from mesh import __version__
from mesh.errors import MeshError
from mesh.kernels import DeviceError
from mesh.peers import logs
from mesh.peers.cli import control, launch, models, peer
from mesh.peers.cli.options import app
from mesh.peers.net.descriptors import raise_limit
from mesh.peers.node.heap import tune_for_start
from mesh.peers.tether import ONE_BLAS_THREAD

# Importing these adds their commands.
__all__ = ["control", "launch", "main", "models", "peer"]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lockstep-mesh {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    logs.configure()


def main() -> None:
    tune_for_start()
    # Nothing here calls BLAS, and starting its threads takes time.
    os.environ.setdefault(*ONE_BLAS_THREAD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    limit = raise_limit()
    try:
        app(prog_name="mesh")
    except (MeshError, DeviceError, OSError, MemoryError, zmq.ZMQError) as error:
        # A launcher stops its daemons when one fails, and that must not interrupt the others' last line.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        cause = f"out of memory: {error}" if isinstance(error, MemoryError) else str(error)
        if getattr(error, "errno", None) == errno.EMFILE:
            cause += f"; {limit} file descriptors are too few, so raise `ulimit -n`"
        logging.getLogger("mesh").error("%s", cause)
        sys.exit(1)
