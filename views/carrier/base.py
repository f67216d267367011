"""What all programs' carriers share: the connection, a round's course, and the proof that it is done."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from mesh.errors import MeshError
from mesh.kernels import DeviceError
from mesh.kernels.basic.elementwise import add
from mesh.kernels.core.backend import Array
from mesh.kernels.core.communication import CommStream, Communicator, Transfer
from mesh.kernels.core.tensor import Memory, Tensor
from mesh.limits import MAX_PEERS
from mesh.program import Floats
from mesh.tree import Span, subtrees
from mesh.views.carrier.buckets import BUCKET_FLOATS, Buckets
from mesh.views.carrier.reduction import Outflow, Reduction, scratch_floats

_RECEIPT_FLOATS = 4


class RoundShape(NamedTuple):
    width: int
    #: As in Buckets.
    split: int
    #: Tells apart the rounds of one step.
    stamp: int = 0


class _Connection(NamedTuple):
    communicator: Communicator
    ticket: bytes
    place: int
    peers: int
    serials: "count[int]"


@dataclass
class _Round:
    connection: _Connection
    step: int
    shards: int
    total: Tensor
    receipt: Array
    has_sent_receipt: bool = False
    is_confirmed: bool = False


class TreeCarrier(ABC):
    """A Carrier. A subclass computes into vectors that only it uses, so that an abort need wait for nothing.

    An aborted peer's kernels may send anything before they end, and its partners cannot tell. So a peer whose
    transfers have all ended before any abort sends a receipt, and a round is done with everyone's in hand.
    """

    def __init__(self, stream: CommStream, bucket_floats: int = BUCKET_FLOATS) -> None:
        self._stream, self._bucket_floats = stream, bucket_floats
        self._connection: _Connection | None = None
        self._round: _Round | None = None
        self._receipts, self._scratch = stream.empty(MAX_PEERS * _RECEIPT_FLOATS), stream.empty(1)
        self._addition = lru_cache(maxsize=1 << 13)(self._bind_addition)
        # Loading a kernel waits for all that run, and in a round some of them wait for other peers.
        self._addition(*[self._scratch.address] * 3, 1)

    @property
    def is_connected(self) -> bool:
        return bool((connection := self._connection) and connection.communicator.is_connected)

    @property
    def failure(self) -> str:
        return connection.communicator.failure if (connection := self._connection) else ""

    @property
    @abstractmethod
    def carries_round(self) -> bool: ...

    def new_ticket(self) -> bytes:
        try:
            return self._stream.new_ticket()
        except DeviceError as error:
            raise MeshError(str(error).removeprefix("NCCL: ")) from error

    def connect(self, ticket: bytes, place: int, peers: int) -> None:
        self.abort()
        self._connection = _Connection(
            self._stream.connect(ticket, place, peers), ticket, place, peers, count()
        )

    def abort(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.communicator.abort()

    def start(self, step: int, spans: Sequence[Span]) -> None:
        connection, self._round = self._connection, None
        if not (connection and connection.communicator.is_connected):
            return
        assert len(spans) == connection.peers
        shards, shape = max(end for _, end in spans), self._shape()
        nodes = [subtrees(shards, (first, end)) for first, end in spans]
        buckets, own = Buckets(shape.width, shape.split, self._bucket_floats), nodes[connection.place]
        self._stream.hold_compute()
        vectors = self._vectors(max(len(own), 1))
        if (
            floats := scratch_floats(buckets, len(spans), sum(map(len, nodes)) - len(own))
        ) > self._scratch.size:
            self._scratch = self._stream.empty(floats)
        reduction = Reduction(
            self._stream,
            connection.communicator,
            lambda *operands: self._addition(*operands)(),
            buckets,
            connection.place,
            nodes,
            {node: vector.address for node, vector in zip(own, vectors, strict=False)},
            vectors[0].address,
            self._scratch.address,
        )
        for index, node in enumerate(own):
            if connection.communicator.is_connected:
                self._compute(step, node, index, reduction if node == own[-1] else None)
        reduction.finish()
        # The time of this call is the peer's pace, by which shards are shared out.
        self._stream.finish_compute()
        terms = repr((connection.ticket, next(connection.serials), step, nodes, shape, buckets.floats))
        receipt = np.frombuffer(hashlib.sha256(terms.encode()).digest(), np.uint32, _RECEIPT_FLOATS)
        self._round = _Round(connection, step, shards, vectors[0], receipt)

    def is_done(self) -> bool:
        if not (round_ := self._round):
            return False
        communicator = round_.connection.communicator
        if round_.is_confirmed:
            return round_.connection is self._connection
        # In this order, since an abort also leaves the stream idle.
        if not (self._stream.is_idle() and communicator.is_connected):
            return False
        if not round_.has_sent_receipt:
            self._trade_receipts(round_)
            return False
        receipts = np.empty((round_.connection.peers, _RECEIPT_FLOATS), np.uint32)
        self._stream.read(self._receipts.narrow(0, 0, receipts.size), receipts)
        round_.is_confirmed = bool((receipts == round_.receipt).all())
        if not round_.is_confirmed:
            communicator.abort(f"in step {round_.step}, the peers did not all complete the same round")
        return round_.is_confirmed

    def total(self) -> Floats:
        total = self._confirmed().total
        self._read(total, out := np.empty(total.size, np.float32))
        return out

    def apply(self, step: int) -> bool:
        """A round that was done can be applied even after an abort."""
        round_ = self._confirmed()
        assert step == round_.step
        if is_finite := self._apply(step, round_.total, round_.shards):
            self._round = None
        return is_finite

    @abstractmethod
    def _shape(self) -> RoundShape:
        """Of the program's open round."""

    @abstractmethod
    def _vectors(self, number: int) -> Sequence[Tensor]:
        """So many, each of the open round's width. They last until the next call."""

    @abstractmethod
    def _compute(self, step: int, node: Span, vector: int, outflow: Outflow | None) -> None:
        """Queue a subtree's sum into the vector of that number."""

    @abstractmethod
    def _read(self, total: Tensor, out: Floats) -> None:
        """`total` is the first vector."""

    @abstractmethod
    def _apply(self, step: int, total: Tensor, shards: int) -> bool:
        """`total` is the first vector, and must stay as it is."""

    def _confirmed(self) -> _Round:
        if not (self._round and self._round.is_confirmed):
            raise MeshError("no round's total has come in from the other peers")
        return self._round

    def _trade_receipts(self, round_: _Round) -> None:
        communicator, _, place, peers, _ = round_.connection
        rows = [self._receipts.narrow(0, peer * _RECEIPT_FLOATS, _RECEIPT_FLOATS) for peer in range(peers)]
        others = [peer for peer in range(peers) if peer != place]
        self._stream.write(rows[place], round_.receipt)
        communicator.exchange(
            [Transfer(peer, rows[place].address, _RECEIPT_FLOATS) for peer in others],
            [Transfer(peer, rows[peer].address, _RECEIPT_FLOATS) for peer in others],
        )
        round_.has_sent_receipt = True

    def _bind_addition(self, left: int, right: int, out: int, floats: int) -> Callable[[], None]:
        tensors = (Memory(self._stream.device, at, 4 * floats).tensor((floats,)) for at in (left, right, out))
        return self._stream.bind(add(*tensors))
