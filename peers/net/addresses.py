"""Check and resolve peers' addresses."""

import ipaddress
import re
import socket
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mesh.errors import BadValue, Unreachable
from mesh.limits import MAX_PEERS

_TCP = re.compile(r"tcp://(?P<host>\[[0-9a-fA-F:.]+(?:%[\w.-]+)?\]|[\w.-]+|\*):(?P<port>\d{1,5})", re.ASCII)
_WILDCARDS = "tcp://*:", "tcp://0.0.0.0:", "tcp://[::]:"


class Address(NamedTuple):
    """One of the places that a TCP endpoint stands for."""

    family: socket.AddressFamily
    #: As `socket.connect` takes it.
    where: tuple[Any, ...]

    @property
    def endpoint(self) -> str:
        if self.family == socket.AF_INET:
            return "tcp://{}:{}".format(*self.where)
        host, port, _, scope = self.where
        return f"tcp://[{host}%{scope}]:{port}" if scope else f"tcp://[{host}]:{port}"

    def is_here(self) -> bool:
        """Whether this host has the address."""
        try:
            with socket.socket(self.family) as probe:
                probe.bind((self.where[0], 0, *self.where[2:]))
        except OSError:
            return False
        return True


def tcp_endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def check_endpoint(endpoint: str) -> str:
    match = _TCP.fullmatch(endpoint)
    if (match and 0 < int(match["port"]) < 65536) or (endpoint.startswith("ipc://") and endpoint[6:]):
        return endpoint
    hint = "; an IPv6 address goes in brackets, as in tcp://[::1]:7700" * (endpoint.count(":") > 2)
    raise BadValue(f"{endpoint!r} is not an address such as tcp://127.0.0.1:7700 or ipc:///tmp/mesh0{hint}")


def is_dialable(endpoint: str) -> bool:
    try:
        return not check_endpoint(endpoint).startswith(_WILDCARDS)
    except BadValue:
        return False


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


def name_in(endpoint: str) -> str:
    """The host, if it has to be looked up."""
    match = _TCP.fullmatch(endpoint)
    if match is None or match["host"] == "*" or needs_ipv6(endpoint):
        return ""
    try:
        ipaddress.ip_address(match["host"])
    except ValueError:
        return match["host"]
    return ""


def resolve(endpoint: str) -> list[Address]:
    """A TCP endpoint's addresses, those of IPv4 first. For a name, this may take long."""
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    host = host.strip("[]").replace("*", "0.0.0.0")
    flags = 0 if name_in(endpoint) else socket.AI_NUMERICHOST
    try:
        found = socket.getaddrinfo(host, int(port), type=socket.SOCK_STREAM, flags=flags)
    except (OSError, UnicodeError) as error:
        cause = f"{host!r} is not an IP address" if flags else f"the name {host!r} does not resolve"
        raise Unreachable(cause) from error
    addresses = dict.fromkeys(Address(family, where) for family, *_, where in found)
    return sorted(addresses, key=lambda address: address.family != socket.AF_INET)


def is_elsewhere(endpoint: str) -> bool:
    """Whether a numeric address is another host's."""
    try:
        return endpoint.startswith("tcp://") and not resolve(endpoint)[0].is_here()
    except Unreachable:
        return False


def expand_wildcard(text: str, own: str) -> str:
    """Where to listen, for a peer that the others dial at `own`. A host of `*` takes in IPv6 if they use it.

    It does not do so always, which would open a peer to a network that its group has no need of.
    """
    with suppress(Unreachable):
        is_wild = text.removeprefix("tcp://").startswith("*:") and own.startswith("tcp://")
        if is_wild and resolve(own)[0].family == socket.AF_INET6:
            return text.replace("*", "[::]", 1)
    return text


def bindable(endpoint: str) -> tuple[str, bool]:
    """The address in the numeric form that ZeroMQ binds, and whether only this host can reach it."""
    if check_endpoint(endpoint).startswith("ipc://"):
        _refuse_taken_path(Path(endpoint[6:]))
        return endpoint, True
    try:
        addresses = resolve(endpoint)
    except Unreachable as error:
        raise BadValue(f"cannot listen on {endpoint}: {error}") from error
    address = next(filter(Address.is_here, addresses), addresses[0])
    return address.endpoint, ipaddress.ip_address(address.where[0]).is_loopback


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
