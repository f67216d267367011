"""Send commands to a peer, and wait for its answers."""

import functools
import math
import os
import re
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import zmq

from mesh import wire
from mesh.errors import BadValue, Refused, Unreachable
from mesh.limits import KEPT_NAME, MAX_REQUEST_BYTES
from mesh.messages import Rejection, Reply, Request
from mesh.ops import Op, rate_to_bits
from mesh.peers.net.addresses import check_endpoint
from mesh.peers.net.dialer import Dialer
from mesh.peers.net.keys import Keys, Role

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

P = ParamSpec("P")
T = TypeVar("T")

_RESEND_S = 0.5
_PREDICT_ROWS = 4096


class Client:
    """Commands for the peer at `endpoint`. Each call has its own connection, so threads may share a client.

    A call raises Refused if the peer declines it, and Unreachable after `timeout` seconds of silence.
    """

    _roles: tuple[Role, ...] = Role.OPERATOR, Role.PEER, Role.MONITOR

    def __init__(
        self, endpoint: str, *, keys: str | os.PathLike[str] | None = None, timeout: float = 5.0
    ) -> None:
        if not 0 < timeout < math.inf:
            raise BadValue(f"the timeout must be a positive number of seconds; got {timeout}")
        self.endpoint, self.timeout = check_endpoint(endpoint), timeout
        self._keys = None if keys is None else Keys(Path(keys))

    def init(
        self,
        *,
        steps: int | None = None,
        shards: int | None = None,
        paused: bool = False,
        first_step: int = 0,
    ) -> None:
        """OP_INIT on every member."""
        self._call("init", steps=steps, shards=shards, paused=paused, first_step=first_step)

    def set_lr(self, rate: float, *, at_step: int | None = None) -> int:
        """OP_SET_LR. Returns the first step that uses the rate."""
        return int(self._call("set_lr", rate_bits=rate_to_bits(rate), at_step=at_step)["step"])

    def task(self) -> int:
        """OP_TASK, on a paused run. Returns the steps done: 64, or fewer at a timeout or the run's end."""
        return self.op(Op.TASK)

    def op(self, code: int, argument: int = 0) -> int:
        """An op by its code. Returns its result, which for an unknown code is 0xffffffff."""
        return int(self._call("op", code=code, argument=argument)["value"])

    def pause(self) -> int:
        """Pause the group. Returns the step at which this peer rests."""
        return int(self._call("pause")["step"])

    def resume(self, *, until: int | None = None) -> None:
        """Let a paused run go on, to pause again at step `until`."""
        self._call("resume", until=until)

    def stop(self) -> None:
        """Have every daemon of the group checkpoint and exit."""
        self._call("stop")

    def evict(self, *ranks: int) -> None:
        """Remove members for good."""
        self._call("evict", ranks=ranks)

    def leave(self) -> int:
        """Have this peer hand its shards over, stop being a member, and exit. Returns its rank."""
        return int(self._call("leave")["rank"])

    def status(self, *, digest: bool = True, losses: bool = False) -> dict[str, Any]:
        """What `mesh status --json` prints. `losses` adds those of the last 256 steps."""
        return self._call("status", digest=digest, losses=losses)

    def dump(self) -> bytes:
        """The peer's 4096-byte view page."""
        return bytes(self._call("dump")["page"])

    def evaluate(self, *, digest: str = "") -> dict[str, float]:
        """`test_loss` and, for a classifier, `test_accuracy`; empty without a test set.

        With `digest`, a peer that holds any other state refuses.
        """
        return self._call("evaluate", **{"digest": digest} if digest else {})

    def statistics(self) -> dict[str, dict[str, float]]:
        """Each parameter's `min`, `max`, `mean`, `std` and `norm`."""
        return self._call("statistics")

    def describe(self, *, whole: bool = False) -> dict[str, Any]:
        """The model's layers, input shape, columns, classes and scaling, as in model.json.

        For a table of plain numbers, only `whole` adds the values that fill its gaps.
        """
        return self._call("describe", **{"whole": True} if whole else {})

    def export(self, folder: str | os.PathLike[str], *, digest: str = "") -> None:
        """Write weights.safetensors, model.json and view.bin, all of one step, and any kept weights.

        With `digest`, a peer that holds any other state refuses.
        """
        from mesh.peers.files import write_atomically

        files = self._call("export", **(state := {"digest": digest} if digest else {}))
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in filter(re.compile(KEPT_NAME).fullmatch, files.get("kept", ())):
            kept = self._call("export", **state, weights=name)
            write_atomically(Path(folder) / f"{name}.safetensors", kept["weights.safetensors"])
        for name in ("weights.safetensors", "view.bin", "model.json"):
            write_atomically(Path(folder) / name, files[name])

    def predict(self, inputs: "ArrayLike") -> "NDArray[np.float32]":
        """One row of outputs for each example along the first axis. The peer applies the job's scaling."""
        import numpy as np

        examples = np.asarray(inputs, np.float32)
        if examples.ndim == 0 or examples.size == 0:
            raise BadValue("there are no examples to predict from")
        rows = max(1, min(_PREDICT_ROWS, (MAX_REQUEST_BYTES - 1024) // examples[0].nbytes))
        outputs = []
        for start in range(0, len(examples), rows):
            chunk = examples[start : start + rows]
            answer = self._call("predict", rows=len(chunk), inputs=chunk.tobytes())
            outputs.append(np.frombuffer(answer["outputs"], np.float32).reshape(len(chunk), -1))
        return np.concatenate(outputs)

    def _call(self, command: str, **arguments: Any) -> dict[str, Any]:
        request = Request(os.urandom(16).hex(), command, arguments)
        try:
            frame = wire.encode(request)
        except (OverflowError, TypeError) as error:
            raise BadValue(f"an argument of {command} cannot be sent: {error}") from error
        if len(frame) > MAX_REQUEST_BYTES:
            raise BadValue(f"the request has {len(frame)} bytes; a peer accepts {MAX_REQUEST_BYTES}")
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        with socket, socket.get_monitor_socket() as events:
            socket.linger = events.linger = 0
            if self._keys:
                self._keys.dial(socket, self._roles)
            try:
                return self._exchange(socket, events, request, frame)
            except zmq.ZMQError as error:
                raise Unreachable(f"cannot dial {self.endpoint}: {error}") from error
            finally:
                socket.disable_monitor()

    def _exchange(
        self, socket: zmq.Socket[bytes], events: zmq.Socket[bytes], request: Request, frame: wire.Frame
    ) -> dict[str, Any]:
        """Resend until the final answer. The peer applies a request once, and says if it is still at it.

        A peer that exits hangs up just after its answer. ZeroMQ would then drop that answer unread if the
        socket were `immediate`, or if it were told to dial again.
        """
        resend_s, deadline_s, seen, is_connected = 0.0, time.monotonic() + self.timeout, 0, False
        dialer, poller = Dialer(socket, self.endpoint, 20), zmq.Poller()
        poller.register(socket, zmq.POLLIN)
        poller.register(events, zmq.POLLIN)
        while time.monotonic() < deadline_s:
            dialer.advance(0.02)
            poller.poll(20)
            event = int.from_bytes(events.recv_multipart()[0][:2], "little") if events.poll(0) else 0
            while socket.poll(0):
                if reply := _reply_to(request, socket.recv()):
                    if reply.final:
                        return reply.result
                    deadline_s = time.monotonic() + self.timeout
            dialer.note(event)
            seen |= event
            if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                raise Refused(f"{self.endpoint} does not know our key")
            if event in (zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_DISCONNECTED):
                is_connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            if is_connected and time.monotonic() >= resend_s and _try_send(socket, frame):
                resend_s = time.monotonic() + min(_RESEND_S, self.timeout / 3)
        raise Unreachable(self._why_silent(seen, dialer))

    def _why_silent(self, seen: int, dialer: Dialer) -> str:
        if not seen & zmq.EVENT_CONNECTED and dialer.problem:
            return f"cannot dial {self.endpoint}: {dialer.problem} (waited {self.timeout:g} s)"
        if not seen & zmq.EVENT_CONNECTED:
            return f"nobody is listening at {self.endpoint} (waited {self.timeout:g} s)"
        if seen & zmq.EVENT_HANDSHAKE_SUCCEEDED:
            return (
                f"{self.endpoint} stopped answering for {self.timeout:g} s; the request may have been applied"
            )
        if seen & zmq.EVENT_DISCONNECTED:
            cause = "has other keys than ours, or none" if self._keys else "needs --keys"
            return f"{self.endpoint} ended the handshake: it {cause}, has too many clients, or is not a peer"
        return f"{self.endpoint} did not answer in {self.timeout:g} s: it is stopped, or is not a peer"


def _reply_to(request: Request, frame: bytes) -> Reply | None:
    """Raises Refused if the frame declines the request."""
    reply = wire.decode(frame)
    if isinstance(reply, Rejection):
        raise Refused(reply.reason)
    if not (isinstance(reply, Reply) and reply.id == request.id):
        return None
    if reply.error:
        raise Refused(reply.error)
    return reply


def _try_send(socket: zmq.Socket[bytes], frame: wire.Frame) -> bool:
    try:
        socket.send(frame, zmq.NOBLOCK)
    except zmq.Again:
        return False
    return True


def _in_thread(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *arguments: P.args, **options: P.kwargs) -> T:
        import asyncio

        return await asyncio.to_thread(method, self._client, *arguments, **options)

    return call


class AsyncClient:
    """Client's methods as coroutines. Cancelling one does not take back a request that was sent."""

    def __init__(
        self, endpoint: str, *, keys: str | os.PathLike[str] | None = None, timeout: float = 5.0
    ) -> None:
        self._client = Client(endpoint, keys=keys, timeout=timeout)

    init = _in_thread(Client.init)
    set_lr = _in_thread(Client.set_lr)
    task = _in_thread(Client.task)
    op = _in_thread(Client.op)
    pause = _in_thread(Client.pause)
    resume = _in_thread(Client.resume)
    stop = _in_thread(Client.stop)
    evict = _in_thread(Client.evict)
    leave = _in_thread(Client.leave)
    status = _in_thread(Client.status)
    dump = _in_thread(Client.dump)
    evaluate = _in_thread(Client.evaluate)
    statistics = _in_thread(Client.statistics)
    describe = _in_thread(Client.describe)
    export = _in_thread(Client.export)
    predict = _in_thread(Client.predict)
