"""The other tasks' side of the rendezvous: find the coordinator, and follow its plan."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path

import zmq

from mesh.errors import BadValue, MeshError
from mesh.peers.launch.cluster import invitation
from mesh.peers.launch.cluster.messages import Plan, Report, decode, encode
from mesh.peers.launch.cluster.rendezvous import REPEAT_TICKS, TICK_S, Cluster, Rendezvous, describe
from mesh.peers.net.addresses import needs_ipv6
from mesh.peers.net.interfaces import own_hosts, source_host
from mesh.peers.net.keys import Keys

# A firewall may drop our packets, so an address that has not answered by then counts as unreachable.
_PROBE_S = 2.0
_LINGER_MS = 1000


class Worker(Rendezvous):
    def __init__(self, cluster: Cluster, shared: Path) -> None:
        super().__init__(cluster)
        self._shared, self._absent_ticks = shared, 0
        self._sent: Report | None = None
        #: The coordinator's addresses, and those of them that have answered.
        self._addresses: list[str] = []
        self._reached: list[str] = []
        self._obstacle = ""

    def _open(self) -> None:
        deadline_s = time.monotonic() + self.cluster.start_timeout_s
        self.wait(
            lambda: self._look() or time.monotonic() > deadline_s,
            lambda: f"task 0: {self._obstacle}",
        )
        if not self._reached:
            raise MeshError(
                f"task {self.task.rank} has not found task 0 in {self.cluster.start_timeout_s:g} s: "
                f"{self._obstacle}"
            )
        self._dealer = self._exits.enter_context(self._socket(zmq.DEALER))
        # With `immediate`, sending fails while the connection is down.
        self._dealer.routing_id, self._dealer.immediate = self.report.boot.encode(), True
        self._dealer.linger = _LINGER_MS
        self._dial(self._dealer, Keys(self.folder), self._reached[0])
        try:
            self.tell(endpoints=tuple(map(self._endpoint_toward, self._addresses)))
        except BadValue as error:
            # The coordinator is told, so that the others need not wait for this task.
            self._trouble = str(error)
            self.tell(endpoints=("",) * len(self._addresses), farewell=self._trouble)

    def _look(self) -> bool:
        """Whether a coordinator has answered that has room for this rank."""
        found = invitation.find(self._shared, self.task)
        if not found:
            self._obstacle = (
                f"it has left no address in {self._shared}. All tasks must share that folder; "
                "if each is to train by itself, set MESH_CLUSTER=none"
            )
            return False
        answers = self._probe(found)
        for folder, addresses in found.items():
            reached = [address for address in addresses if self._has_room(answers.get((folder, address)))]
            if reached:
                self.folder, self._addresses, self._reached = folder, addresses, reached
                return True
        tried = ", ".join(address for addresses in found.values() for address in addresses)
        self._obstacle = (
            f"another process is its task {self.task.rank}"
            if answers
            else f"it does not answer at {tried}. See --interface and --port, or MESH_INTERFACE"
        )
        return False

    def _probe(self, found: dict[Path, list[str]]) -> dict[tuple[Path, str], Plan]:
        """Ask at every address at once. The keys tell the coordinator from whoever else has its address."""
        answers: dict[tuple[Path, str], Plan] = {}
        with ExitStack() as stack:
            dealers, poller = {}, zmq.Poller()
            for folder, addresses in found.items():
                # The folder may be removed at any moment.
                with suppress(BadValue):
                    keys = Keys(folder)
                    for address in addresses:
                        dealer = stack.enter_context(self._socket(zmq.DEALER))
                        self._dial(dealer, keys, address)
                        dealer.send(encode(self.report))
                        dealers[dealer] = folder, address
                        poller.register(dealer, zmq.POLLIN)
            deadline_s = time.monotonic() + _PROBE_S
            while dealers and (left_s := deadline_s - time.monotonic()) > 0:
                for dealer, _ in poller.poll(int(left_s * 1000) + 1):
                    folder, _ = place = dealers[dealer]
                    answers[place] = plan = decode(Plan, dealer.recv())
                    if self._has_room(plan) and all((folder, other) in answers for other in found[folder]):
                        return answers
        return answers

    def _has_room(self, plan: Plan | None) -> bool:
        return plan is not None and not plan.boots[self.task.rank]

    def _endpoint_toward(self, address: str) -> str:
        if address not in self._reached:
            return ""
        source = source_host(address)
        hosts = own_hosts(self.cluster.interface) if self.cluster.interface else [source]
        alike = [host for host in hosts if (":" in host) == needs_ipv6(address)]
        return self._own_endpoint(source if source in alike else alike[0]) if alike else ""

    def _dial(self, dealer: zmq.Socket[bytes], keys: Keys, address: str) -> None:
        keys.dial(dealer)
        dealer.ipv6 = needs_ipv6(address)
        dealer.connect(address)

    def _trade(self, repeats: bool) -> bool:
        while self._dealer.poll(0):
            self.plan = decode(Plan, self._dealer.recv())
            if self.plan.boots[self.task.rank] != self.report.boot:
                raise MeshError(f"another process is task {self.task.rank} of this run")
        if is_over := self.plan.outcome is not None:
            self.tell(farewell=self.report.farewell or "the run is over")
        if not repeats and self.report == self._sent:
            return not is_over
        try:
            self._dealer.send(encode(report := self.report), zmq.NOBLOCK)
            self._sent, self._absent_ticks = report, 0
        except zmq.Again:
            self._absent_ticks += REPEAT_TICKS * repeats
            if self._absent_ticks * TICK_S >= self._lost_after_s and not is_over:
                raise MeshError("task 0 is lost: it has died, or cannot be reached") from None
        return not is_over

    def _leave(self, error: BaseException | None) -> None:
        self.tell(farewell=self.report.farewell or (describe(error) if error else "it has ended"))
        # The connection may not be up yet.
        deadline_s = time.monotonic() + _PROBE_S
        while self._sent != self.report and self._thread.is_alive() and time.monotonic() < deadline_s:
            time.sleep(TICK_S)
