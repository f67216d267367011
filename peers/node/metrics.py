"""Serve a peer's status as Prometheus metrics."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mesh.errors import MeshError
from mesh.messages import Phase

_COUNTERS = {"steps": "Steps taken", "timeouts": "Rounds' waits that timed out", "inits": "OP_INITs seen"}
#: By field of the status. A list counts by its length.
_GAUGES = {
    "step": ("step", "The next step"),
    "loss": ("loss", "The latest step's loss"),
    "lr": ("learning_rate", "The rate that OP_SET_LR sets"),
    "steps_per_s": ("steps_per_second", "The speed over the last two seconds"),
    "err": ("err", "1 if the latest task had a timeout"),
    "pending": ("pending", "1 while a round that timed out is open"),
    "waiting_s": ("waiting_seconds", "How long the open round has waited"),
    "members": ("members", "Ranks that have not left or been evicted"),
    "standby": ("spare_peers", "Members that stay out of the rounds"),
    "covering": ("covered_peers", "Lost peers whose shards are computed in their place"),
    "trouble": ("troubles", "Present faults, which `mesh status` names"),
    "checkpoint_step": ("checkpoint_step", "The step of the newest checkpoint on disk"),
    "agreed_step": ("agreed_step", "The newest step at which another peer confirmed the state"),
}


class _Collector:
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        rank = str(status["rank"])
        for name, meaning in _COUNTERS.items():
            counter = CounterMetricFamily(f"mesh_{name}", meaning, labels=["rank"])
            counter.add_metric([rank], status["counters"][name])
            yield counter
        for field, (name, meaning) in _GAUGES.items():
            if (value := status.get(field)) is not None:
                gauge = GaugeMetricFamily(f"mesh_{name}", meaning, labels=["rank"])
                gauge.add_metric([rank], len(value) if isinstance(value, list) else value)
                yield gauge
        if shares := status.get("shares"):
            own = GaugeMetricFamily("mesh_own_shards", "The shards that this peer computes", labels=["rank"])
            own.add_metric([rank], shares[status["rank"]])
            yield own
            times = GaugeMetricFamily("mesh_step_seconds", "A step's time, by work", labels=["rank", "work"])
            for work, seconds in status["step_time"].items():
                times.add_metric([rank, work], seconds)
            yield times
        states = GaugeMetricFamily("mesh_state", "1 for the peer's state", labels=["rank", "state"])
        for phase in Phase:
            states.add_metric([rank, phase.value], phase == status["state"])
        yield states


def serve_metrics(host: str, port: int, status: Callable[[], dict[str, Any]]) -> Callable[[], None]:
    """From a thread. Return the function that ends it."""
    registry = CollectorRegistry()
    registry.register(_Collector(status))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise MeshError(f"cannot serve metrics on {host}:{port}: {error}") from error

    def close() -> None:
        server.shutdown()
        server.server_close()

    return close
