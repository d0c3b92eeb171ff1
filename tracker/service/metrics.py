"""The optional HTTP port, with a health check at /health and Prometheus metrics at /metrics."""

from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from socket import socket
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Metric, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ...proto.stack import Outcome
from .daemon import Daemon

# The daemon is unhealthy if its event loop has published no status for this long.
_MAX_STATUS_AGE_S = 10.0
# Time after which the connection of a client that sends no request is closed.
_REQUEST_TIMEOUT_S = 5.0


class MetricsEndpoint:
    """Serves the status that `daemon` last published, so that a request never waits for a volume."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def handle_connection(self, connection: socket) -> None:
        """Reply to the HTTP request on `connection`."""
        with suppress(OSError):
            _RequestHandler(connection, self)

    def find_fault(self) -> str | None:
        """Return why the daemon is unhealthy, or None if it is healthy."""
        status, published_at = self._daemon.published_status
        if self._daemon.clock() - published_at > _MAX_STATUS_AGE_S:
            return f"the event loop has not run for more than {_MAX_STATUS_AGE_S:g} s"
        return "the recording has stopped" if status.recording == "failed" else None

    def collect(self) -> Iterator[Metric]:
        """Yield the daemon's metrics. The Prometheus client calls this for each request."""
        status, _ = self._daemon.published_status
        info = GaugeMetricFamily("fetaltrack_info", "The engine and the model.", labels=["engine", "model"])
        info.add_metric([status.engine, status.model_fingerprint or ""], 1)
        volumes = CounterMetricFamily("fetaltrack_volumes", "Volumes by result.", labels=["result"])
        for result in "tracked", "skipped", "refused":
            volumes.add_metric([result], getattr(status, result))
        stacks = CounterMetricFamily("fetaltrack_stacks", "Stacks that have ended, by outcome.", labels=["outcome"])
        for outcome in get_args(Outcome):
            stacks.add_metric([outcome], self._daemon.statistics.outcome_counts[outcome])
        latencies = GaugeMetricFamily(
            "fetaltrack_latency_seconds", "Time from a volume's arrival to a result.", labels=["result", "percentile"]
        )
        for result, latency in ("prescription", status.prescription_latency), ("pose", status.pose_latency):
            for percentile in ("50", "95", "99") if latency else ():
                latencies.add_metric([result, percentile], getattr(latency, f"p{percentile}_ms") / 1000)
        yield from (info, volumes, stacks, latencies)
        yield GaugeMetricFamily("fetaltrack_healthy", "1 if /health reports no fault.", self.find_fault() is None)
        if (age_s := status.last_volume_age_s) is not None:
            yield GaugeMetricFamily("fetaltrack_last_volume_age_seconds", "Time since the last volume.", age_s)


class _RequestHandler(MetricsHandler):
    """Handles one request during construction, as every `socketserver` handler does."""

    timeout = _REQUEST_TIMEOUT_S

    def __init__(self, connection: socket, endpoint: MetricsEndpoint) -> None:
        self.registry = endpoint.registry
        self._endpoint = endpoint
        no_server: Any = None  # only the request log, which `MetricsHandler` disables, refers to the server
        super().__init__(connection, connection.getpeername(), no_server)

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            super().do_GET()
        elif path == "/health":
            fault = self._endpoint.find_fault()
            self._send_text(HTTPStatus.SERVICE_UNAVAILABLE if fault else HTTPStatus.OK, fault or "ok")
        else:
            self._send_text(HTTPStatus.NOT_FOUND, "the paths are /health and /metrics")

    def _send_text(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
