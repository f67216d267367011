"""Refuse what exact mode does not cover, and say where the user's code asked for it."""

import sys
import sysconfig
from pathlib import Path
from traceback import walk_stack

import torch

import mesh
from mesh.errors import BadValue

_OURS_AND_PYTORCHS = tuple(f"{Path(str(package.__file__)).parent}/" for package in (mesh, torch))
_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))


class NotExact(BadValue):
    """An operator, a type or a setting that exact mode does not cover."""


def not_covered(what: str, advice: str = "") -> NotExact:
    """It names the user's line, and the library's if one lies between."""
    frames = [(frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe())]
    outside = [frame for frame in frames if not frame[0].startswith((*_OURS_AND_PYTORCHS, "<frozen"))]
    users = [frame for frame in outside if not frame[0].startswith(_LIBRARIES)]
    places = [f"{file}, line {line}" for file, line in dict.fromkeys(outside[:1] + users[:1])]
    where = f", at {', from '.join(places)}" if places else ""
    return NotExact(f"exact mode does not cover {what}{where}" + f". {advice}" * bool(advice))
