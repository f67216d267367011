"""This host's addresses, and which of them leads to another host."""

import errno
import ipaddress
import socket
from collections.abc import Collection
from contextlib import suppress

import psutil

from mesh.errors import BadValue, Unreachable
from mesh.peers.net.addresses import Address, resolve, tcp_endpoint

# Long enough for TCP to try four times.
_REACH_S = 10.0


def own_hosts(interfaces: str = "", known_as: str = "") -> list[str]:
    """The numeric addresses at which others may reach this host, the likeliest first.

    They are those of `interfaces`, a list with commas; or else of every interface but loopback. Those that
    the name `known_as` stands for lead, and faster interfaces come before slower ones.
    """
    assigned, states = psutil.net_if_addrs(), psutil.net_if_stats()
    names = [name.strip() for name in interfaces.split(",") if name.strip()]
    if names and assigned.keys().isdisjoint(names):
        raise BadValue(f"{socket.gethostname()} has no interface {interfaces!r}, only {', '.join(assigned)}")
    working = [name for name in names or assigned if name not in states or states[name].isup]
    if not names:
        working.sort(key=lambda name: -states[name].speed if name in states else 0)
    hosts = [
        entry.address
        for name in working
        for family in (socket.AF_INET, socket.AF_INET6)
        for entry in assigned.get(name, ())
        if entry.family == family and _is_usable(entry.address, may_be_loopback=bool(names))
    ]
    if not hosts:
        where = f"on {', '.join(names)}" if names else "but loopback"
        raise BadValue(f"{socket.gethostname()} has no usable address {where}")
    known = [] if names else _hosts_named(known_as)
    return sorted(dict.fromkeys(hosts), key=lambda host: host not in known)


def aliases(name: str) -> set[str]:
    """The addresses, but for loopback ones, that this host has or that `name` stands for."""
    families = socket.AF_INET, socket.AF_INET6
    own = (e.address for entries in psutil.net_if_addrs().values() for e in entries if e.family in families)
    return {host for host in (*own, *_hosts_named(name)) if _is_global(host)}


def may_stand_for(name: str, theirs: Collection[str]) -> bool:
    """Whether a name, as it resolves here, may mean the host that has these `aliases`."""
    hosts = _hosts_named(name)
    if far := set(filter(_is_global, hosts)):
        return not far.isdisjoint(theirs)
    return not hosts or aliases("") <= set(theirs)


def loopback_host() -> str:
    return "127.0.0.1" if Address(socket.AF_INET, ("127.0.0.1", 0)).is_here() else "::1"


def source_host(endpoint: str) -> str:
    """The address from which this host would dial a numeric endpoint. No packet is sent."""
    (address,) = resolve(endpoint)
    with socket.socket(address.family, socket.SOCK_DGRAM) as probe:
        probe.connect(address.where)
        return str(probe.getsockname()[0])


def is_reachable(endpoint: str) -> bool:
    """Whether packets get to a numeric endpoint and back. Nobody need be listening there."""
    (address,) = resolve(endpoint)
    with socket.socket(address.family) as probe:
        probe.settimeout(_REACH_S)
        return probe.connect_ex(address.where) in (0, errno.ECONNREFUSED)


def reserve_port(host: str) -> socket.socket:
    """A free port stays ours for as long as this socket is open. A peer can bind it, also after a restart."""
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.bind((host, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def _is_global(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return not (address.is_loopback or address.is_link_local)


def _is_usable(host: str, may_be_loopback: bool) -> bool:
    """An IPv6 address of link scope means nothing without the other host's name for the link."""
    address = ipaddress.ip_address(host)
    if (address.version == 6 and address.is_link_local) or (address.is_loopback and not may_be_loopback):
        return False
    return resolve(tcp_endpoint(host, 1))[0].is_here()


def _hosts_named(name: str) -> list[str]:
    with suppress(Unreachable):
        if name:
            return [address.where[0] for address in resolve(tcp_endpoint(name, 1))]
    return []
