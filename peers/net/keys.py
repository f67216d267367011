"""CURVE keys, and the roles that they give."""

import os
from enum import IntEnum
from pathlib import Path

import zmq
from zmq.auth import certs

from mesh.errors import BadValue

ZAP_DOMAIN = "lockstep-mesh"


class Role(IntEnum):
    """Each may do what those before it may."""

    MONITOR = 1
    OPERATOR = 2
    PEER = 3


def generate(folder: Path) -> None:
    """Write a key pair for each role, readable by the owner alone."""
    if taken := next(folder.glob("*.key*"), None):
        raise BadValue(f"{taken} exists; keygen never overwrites keys, so give it a new folder")
    mask = os.umask(0o077)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for role in Role:
            certs.create_certificates(folder, role.name.lower())
    finally:
        os.umask(mask)


class Keys:
    """A folder of keys: ROLE.key files are public, and ROLE.key_secret files are secret."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._server, _ = _load(folder / "peer.key")

    def dial(self, socket: zmq.Socket[bytes], roles: tuple[Role, ...] = (Role.PEER,)) -> None:
        """Connect as the first of `roles` whose secret is in the folder."""
        socket.curve_publickey, socket.curve_secretkey = self._pair(roles)
        socket.curve_serverkey = self._server

    def serve(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_publickey, socket.curve_secretkey = self._pair((Role.PEER,))
        socket.curve_server = True
        # Without these, a server whose authenticator is missing would accept any key.
        socket.zap_domain = ZAP_DOMAIN.encode()
        socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)

    def allow_list(self) -> dict[str, Role]:
        """Every public key whose file's name starts with a role's."""
        return {
            _load(path)[0].decode(): role
            for role in Role
            for path in self._folder.glob(f"{role.name.lower()}*.key")
        }

    def _pair(self, roles: tuple[Role, ...]) -> tuple[bytes, bytes]:
        paths = [self._folder / f"{role.name.lower()}.key_secret" for role in roles]
        path = next((path for path in paths if path.exists()), paths[0])
        public, secret = _load(path)
        if secret is None:
            raise BadValue(f"{path} holds no secret key")
        return public, secret


def _load(path: Path) -> tuple[bytes, bytes | None]:
    try:
        public, secret = certs.load_certificate(path)
    except (OSError, ValueError, IndexError) as error:
        raise BadValue(f"cannot read the key {path}: {error}. `mesh keygen` makes keys") from error
    if any(key is not None and (len(key) != 40 or not key.isascii()) for key in (public, secret)):
        raise BadValue(f"{path} is damaged: a key has 40 characters")
    return public, secret
