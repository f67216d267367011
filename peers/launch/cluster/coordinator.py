"""Task 0's side of the rendezvous: admit the workers, choose the network, and notice who is lost."""

import logging
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import zmq
from zmq.auth.thread import ThreadAuthenticator

from mesh.errors import MeshError, name_ranks
from mesh.peers.launch.cluster import invitation
from mesh.peers.launch.cluster.messages import Plan, Report, decode, encode
from mesh.peers.launch.cluster.rendezvous import REPEAT_TICKS, TICK_S, Cluster, Rendezvous, describe
from mesh.peers.net.addresses import tcp_endpoint
from mesh.peers.net.interfaces import is_reachable, loopback_host, own_hosts
from mesh.peers.net.keys import ZAP_DOMAIN, Keys, Role
from mesh.peers.store.outdir import OutDir

_log = logging.getLogger("mesh")
# How long a failure is kept for the tasks that have not heard it, some of which may still be starting.
_LAST_WORD_S = 10.0
_LEFTOVERS_S = 60.0


class Coordinator(Rendezvous):
    def __init__(self, cluster: Cluster, shared: Path) -> None:
        super().__init__(cluster)
        self._shared, self._changing = shared, threading.Lock()
        self._workers: dict[int, Report] = {}
        self._absent_ticks, self._sent = Counter[int](), self.plan

    @property
    def reports(self) -> dict[int, Report]:
        return {0: self.report} | self._workers

    def announce(self, **changes: Any) -> None:
        with self._changing:
            self.plan = replace(self.plan, **changes)

    def open_out(self, path: Path) -> OutDir:
        """The processes of a job that was just preempted may still be writing their checkpoints."""
        out = OutDir(path, patience_s=min(self.cluster.start_timeout_s, _LEFTOVERS_S))
        if path == self._shared:
            invitation.remove_others(self.folder)
        return out

    def gather(self) -> None:
        """Wait for every task, and announce their addresses on the first network that they all reach."""
        deadline_s = time.monotonic() + self.cluster.start_timeout_s
        self.wait(
            lambda: not self._missing() or any(self.plan.gone) or time.monotonic() > deadline_s,
            lambda: f"the tasks of {name_ranks(self._missing())} to find it through {self._shared}",
        )
        self.require_all()
        if missing := self._missing():
            raise MeshError(
                f"the tasks of {name_ranks(missing)} have not come in {self.cluster.start_timeout_s:g} s. "
                f"Each must see the folder {self._shared}, and reach one of {', '.join(self._addresses)}"
            )
        reports = [report for _, report in sorted(self.reports.items())]
        blocked: list[str] = []
        for endpoints in filter(all, zip(*(report.endpoints for report in reports), strict=True)):
            with ThreadPoolExecutor(len(endpoints)) as pool:
                answers = list(pool.map(is_reachable, endpoints))
            if all(answers):
                self.announce(endpoints=endpoints)
                return
            blocked += [f"task {rank} at {ep}" for rank, ep in enumerate(endpoints) if not answers[rank]]
        if blocked:
            raise MeshError(
                f"task 0 cannot reach {', '.join(blocked)}. Behind a firewall, see --port; "
                "to use another network, --interface or MESH_INTERFACE"
            )
        raise MeshError(
            f"none of task 0's addresses is reached by all tasks: {', '.join(self._addresses)}. "
            "Name the network with --interface or MESH_INTERFACE"
        )

    def require_all(self) -> None:
        if cause := next(filter(None, self.plan.gone), None):
            raise MeshError(cause)

    def wait_until_closed(self) -> None:
        """Until no peer writes to its state folder any more."""
        deadline_s = time.monotonic() + self.cluster.start_timeout_s
        while ranks := [r for r, it in self.reports.items() if not (it.is_closed or self.plan.gone[r])]:
            if time.monotonic() > deadline_s or not self._thread.is_alive():
                _log.warning("the peers of %s have not stopped, and are not waited for", name_ranks(ranks))
                return
            time.sleep(TICK_S)

    def _missing(self) -> list[int]:
        return [rank for rank in range(self.task.size) if rank not in self.reports]

    def _open(self) -> None:
        if self.task.is_on_one_host and not self.cluster.interface:
            hosts = [loopback_host()]
        else:
            hosts = own_hosts(self.cluster.interface, self.task.first_host)
        self.folder = invitation.create(self._shared, self.task)
        self._exits.callback(shutil.rmtree, self.folder, ignore_errors=True)
        keys = Keys(self.folder)
        authenticator = ThreadAuthenticator(self._context, log=logging.getLogger("zmq.auth"))
        authenticator.start()
        self._exits.callback(authenticator.stop)
        authenticator.configure_curve_callback(ZAP_DOMAIN, _PeersOnly(keys))
        self._router = router = self._exits.enter_context(self._socket(zmq.ROUTER))
        router.router_mandatory = router.router_handover = True
        keys.serve(router)
        self._addresses = [self._listen(host) for host in hosts]
        self.tell(endpoints=tuple(map(self._own_endpoint, hosts)))
        invitation.publish(self.folder, self._addresses)

    def _listen(self, host: str) -> str:
        endpoint = tcp_endpoint(host, self.cluster.port + self.task.size if self.cluster.port else 0)
        self._router.ipv6 = ":" in host
        try:
            self._router.bind(endpoint)
        except zmq.ZMQError as error:
            raise MeshError(f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}") from error
        return self._router.getsockopt_string(zmq.LAST_ENDPOINT)

    def _trade(self, repeats: bool) -> bool:
        while self._router.poll(0):
            route, *_, frame = self._router.recv_multipart()
            if (report := decode(Report, frame)).endpoints:
                self._admit(report)
            if self.plan.boots[report.rank].encode() != route:
                self._send(route, self.plan)
        plan = self.plan
        for rank, report in self._workers.items() if repeats or plan != self._sent else ():
            if self._send(report.boot.encode(), plan):
                self._absent_ticks[rank] = 0
            elif repeats:
                self._absent_ticks[rank] += REPEAT_TICKS
                if self._absent_ticks[rank] * TICK_S >= self._lost_after_s:
                    self._mark_gone(rank, f"task {rank} is lost: it has died, or cannot be reached")
        self._sent = plan
        return True

    def _admit(self, report: Report) -> None:
        rank, boots = report.rank, list(self.plan.boots)
        if boots[rank] in ("", report.boot):
            boots[rank] = report.boot
            # A new dict, since other threads read it.
            self._workers = self._workers | {rank: report}
            self.announce(boots=tuple(boots))
            if report.farewell:
                self._mark_gone(rank, f"task {rank} has left: {report.farewell}")

    def _mark_gone(self, rank: int, cause: str) -> None:
        self.announce(gone=tuple(old or cause * (at == rank) for at, old in enumerate(self.plan.gone)))

    def _send(self, route: bytes, plan: Plan) -> bool:
        try:
            self._router.send_multipart([route, encode(plan)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def _leave(self, error: BaseException | None) -> None:
        self.announce(outcome=f"task 0 has stopped: {describe(error)}" if error else "")
        deadline_s = time.monotonic() + _LAST_WORD_S
        while time.monotonic() < deadline_s and self._thread.is_alive():
            is_late = isinstance(error, Exception) and self._missing()
            if not is_late and all(self.plan.gone[r] or self._absent_ticks[r] for r in self._workers):
                return
            time.sleep(TICK_S)


class _PeersOnly:
    def __init__(self, keys: Keys) -> None:
        self._roles = keys.allow_list()

    def callback(self, _domain: str, key: bytes) -> bool:
        return self._roles.get(key.decode()) is Role.PEER
