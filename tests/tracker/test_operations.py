"""Health checks, Prometheus metrics, latency percentiles and systemd notifications."""

import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pull_harness import PullHarness
from stub_stages import make_volume

from fetaltrack.proto import Control, send_control
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.tools.local_daemon import ANY_PORT
from fetaltrack.tracker.service.metrics import MetricsEndpoint


def fetch_page(address, path):
    with closing(HTTPConnection(*parse_tcp_address(address), timeout=60)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_a_daemon_serves_health_and_metrics_and_notifies_systemd(
    start_daemon_thread, create_tracker, clock, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)  # the absolute path can exceed the length limit of a socket address
    monkeypatch.setenv("NOTIFY_SOCKET", "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("notify")
        manager.settimeout(60)
        with start_daemon_thread(create_tracker(), clock, metrics=ANY_PORT) as daemon:
            daemon.track_volume(make_volume(0))
            send_control(Control("status"), daemon.addresses["control"], 60)
            health, metrics, other = (
                fetch_page(daemon.addresses["metrics"], path) for path in ("/health", "/metrics", "/")
            )
        assert [manager.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"STOPPING=1"]
    assert (health, metrics[0], other[0]) == ((200, "ok\n"), 200, 404)
    samples = [sample for family in text_string_to_metric_families(metrics[1]) for sample in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["fetaltrack_volumes_total", "tracked"] == values["fetaltrack_healthy",] == 1
    assert sum(name == "fetaltrack_latency_seconds" for name, *_ in values) == 6


def test_a_stalled_event_loop_is_unhealthy(create_tracker):
    with PullHarness(create_tracker()) as harness:
        endpoint = MetricsEndpoint(harness.daemon)
        harness.now = 11.0
        assert "event loop" in endpoint.find_fault()
        harness.daemon.publish_status()
        assert endpoint.find_fault() is None


def test_the_status_has_latency_percentiles_from_the_arrival_of_each_volume(create_tracker):
    with PullHarness(create_tracker()) as harness:
        assert harness.daemon.get_status().pose_latency is None
        for index in range(11):
            harness.daemon.handle_volume(make_volume(index), harness.now)
            harness.now += index / 1000
            harness.daemon.step()
        status = harness.daemon.get_status()
    for latency in status.prescription_latency, status.pose_latency:
        assert (latency.count, latency.p50_ms, latency.p95_ms, latency.max_ms) == pytest.approx((11, 5, 9.5, 10))
