"""Give each peer a GPU.

A peer computes on the first card that it sees, so its card is put first in CUDA_VISIBLE_DEVICES. The others
stay visible, as NCCL needs for its direct paths.
"""

import ctypes
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence

from mesh.errors import BadValue, MeshError

VISIBLE = "CUDA_VISIBLE_DEVICES"
_DRIVER = "libcuda.so.1"
_DEVICE = re.compile(r"cpu|auto|cuda(:\d{1,4})?", re.ASCII)
_COUNT_S = 120.0
# CUDA reads the variable once in a process's life, so another process does the counting.
_COUNT = f"""
import ctypes
driver, count = ctypes.CDLL({_DRIVER!r}), ctypes.c_int()
if not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))):
    print(count.value)
"""


def check_device(text: str) -> str:
    if not _DEVICE.fullmatch(device := text.strip().lower()):
        raise BadValue(f"--device cannot be {device!r}; expected cpu, cuda, cuda:N or auto")
    return device


def kind_of(device: str) -> str:
    """cpu, cuda or auto."""
    return device.partition(":")[0]


def devices_for(text: str, peers: int | None) -> list[str]:
    """One device for each peer, from a list of one or of as many."""
    devices = list(map(check_device, text.split(",")))
    if len(devices) == 1:
        return devices * (peers or 2)
    if peers not in (None, len(devices)):
        raise BadValue(f"--device lists {len(devices)} devices, but --peers is {peers}")
    return devices


def visible_cards() -> list[str]:
    """The cards that CUDA shows this process, each as CUDA_VISIBLE_DEVICES would name it."""
    command = sys.executable, "-I", "-S", "-c", _COUNT
    try:
        count = int(subprocess.run(command, capture_output=True, timeout=_COUNT_S).stdout or 0)
    except subprocess.TimeoutExpired as error:
        raise MeshError(f"the CUDA driver has not counted its cards in {_COUNT_S:g} s") from error
    if VISIBLE not in os.environ:
        return list(map(str, range(count)))
    # CUDA ignores whatever follows an entry that it does not know.
    return [entry.strip() for entry in os.environ[VISIBLE].split(",")][:count]


def choose_cards(devices: Sequence[str], cards: Sequence[str]) -> list[int | None]:
    """Each peer's place in `cards`. One that names no card takes the least used."""
    named = {rank: int(device.partition(":")[2]) for rank, device in enumerate(devices) if ":" in device}
    if missing := [index for index in named.values() if index >= len(cards)]:
        seen = ", ".join(f"cuda:{index}" for index in range(len(cards))) or "no usable GPU"
        limit = f" with {VISIBLE}={os.environ[VISIBLE]}" if VISIBLE in os.environ else ""
        raise BadValue(f"--device cuda:{missing[0]}: there is no such card; this process sees {seen}{limit}")
    users = Counter(named.values())
    for rank, device in enumerate(devices):
        if device in ("cuda", "auto") and cards:
            named[rank] = index = min(range(len(cards)), key=users.__getitem__)
            users[index] += 1
    return [named.get(rank) for rank in range(len(devices))]


def card_variables(devices: Sequence[str]) -> list[dict[str, str]]:
    """What to add to the environment of each of a host's peers."""
    has_choice = any(":" in device for device in devices) or len(devices) - list(devices).count("cpu") > 1
    cards = visible_cards() if has_choice else []
    return [
        {VISIBLE: ",".join([cards[index], *cards[:index], *cards[index + 1 :]])} if index else {}
        for index in choose_cards(devices, cards)
    ]


def take_card(device: str) -> str:
    """For a process that computes itself, before CUDA starts in it. Return the device's kind."""
    os.environ.update(card_variables([device := check_device(device)])[0])
    return kind_of(device)


def has_cuda_started() -> bool:
    try:
        return not ctypes.CDLL(_DRIVER).cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    except OSError:
        return False
