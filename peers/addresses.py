"""Check peers' addresses."""

import ipaddress
import re
import socket
import stat
from pathlib import Path

from mesh.errors import BadValue
from mesh.limits import MAX_PEERS

_TCP = re.compile(r"tcp://(?P<host>\[[0-9a-fA-F:.]+\]|[\w.-]+|\*):(?P<port>\d{1,5})", re.ASCII)


def check_endpoint(endpoint: str) -> str:
    match = _TCP.fullmatch(endpoint)
    if (match and 0 < int(match["port"]) < 65536) or (endpoint.startswith("ipc://") and endpoint[6:]):
        return endpoint
    raise BadValue(f"{endpoint!r} is not an address such as tcp://127.0.0.1:7700 or ipc:///tmp/mesh0")


def split_endpoints(text: str) -> list[str]:
    endpoints = [check_endpoint(part.strip()) for part in text.split(",") if part.strip()]
    if not 1 <= len(endpoints) <= MAX_PEERS:
        raise BadValue(f"a group has 1 to {MAX_PEERS} peers; --peers lists {len(endpoints)}")
    if repeated := next((e for e in endpoints if endpoints.count(e) > 1), None):
        raise BadValue(f"--peers lists {repeated} twice; each rank needs its own address")
    return endpoints


def split_host_port(text: str, option: str) -> tuple[str, int]:
    match = _TCP.fullmatch(f"tcp://{text}")
    if not match or not 0 < int(match["port"]) < 65536:
        raise BadValue(f"{option} takes HOST:PORT, such as 127.0.0.1:9700; not {text!r}")
    return match["host"].strip("[]").replace("*", "0.0.0.0"), int(match["port"])


def needs_ipv6(endpoint: str) -> bool:
    return endpoint.startswith("tcp://[")


def bindable(endpoint: str) -> tuple[str, bool]:
    """The address in the numeric form that ZeroMQ binds, and whether only this host can reach it."""
    match = _TCP.fullmatch(check_endpoint(endpoint))
    if match is None:
        _refuse_taken_path(Path(endpoint[6:]))
        return endpoint, True
    host = match["host"]
    if needs_ipv6(endpoint):
        try:
            return endpoint, ipaddress.ip_address(host[1:-1]).is_loopback
        except ValueError as error:
            raise BadValue(f"cannot listen on {endpoint}: {error}") from error
    try:
        address = "0.0.0.0" if host == "*" else socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise BadValue(f"cannot listen on {endpoint}: the name {host!r} does not resolve") from error
    return f"tcp://{address}:{match['port']}", ipaddress.ip_address(address).is_loopback


def _refuse_taken_path(path: Path) -> None:
    """ZeroMQ would silently delete whatever is at an ipc path, a live peer's socket too."""
    if not path.exists():
        return
    if not stat.S_ISSOCK(path.stat().st_mode):
        raise BadValue(f"cannot listen on ipc://{path}: a file that is not a socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if probe.connect_ex(str(path)) == 0:
            raise BadValue(f"cannot listen on ipc://{path}: the address is already in use")
