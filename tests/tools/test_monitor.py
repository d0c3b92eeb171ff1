"""Tests of the monitor: in a browser connected to a real daemon, and of its timeouts with explicit timestamps."""

import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from threading import Event, Thread

import numpy as np
import pytest
import zmq
from playwright.sync_api import expect
from scripted_daemon import ScriptedDaemon
from test_commissioning import SHAPE, VOXEL_MM, render_phantom

from fetaltrack.proto import Control, Error, Plan, Status, Volume, send_control
from fetaltrack.proto.keys import configure_curve_server, create_keys
from fetaltrack.proto.stack import StackProgress
from fetaltrack.proto.transforms import make_affine, transform_points
from fetaltrack.proto.wire import decode_reply, encode_message
from fetaltrack.tools import colours
from fetaltrack.tools.local_daemon import ANY_PORT, LocalDaemon
from fetaltrack.tools.simulation.exam import make_centred_grid
from fetaltrack.tools.viewer.monitor import serve_monitor
from fetaltrack.tools.viewer.monitor_state import MonitorState
from fetaltrack.tools.viewer.scenes import SceneBuilder

SERIES_NAME_WITH_MARKUP = "</script><b>Ünï & $data"
STATUS = Status("engine", 1, 1, 0, 0, 0.0, deadline_s=2.0, slices="fresh")
FETUS_WIDTH_VOXELS = 80
SLICE_COLOUR_SCRIPT = """() => {
  const { hidden, data } = getElement("body");
  return !hidden && data[0].visible ? data[0].line.color : null;
}"""
RECORD_FRAMES_SCRIPT = """() => {
  window.recordedFrames = [];
  const recordFrame = () =>
    recordedFrames.push(`${getElement("state").textContent}|${getElement("volume-label").textContent}`);
  new MutationObserver(recordFrame).observe(document.querySelector("header"), { subtree: true, childList: true });
}"""
CAMERA_POSITION_SCRIPT = "Object.values(getCamera().eye).map((value) => Math.round(1000 * value))"
# Plotly's camera has inertia. It has stopped once its controller has advanced in time without moving it.
WAIT_FOR_CAMERA_SCRIPT = f"""async () => {{
  const getState = () => ({{
    time: getElement("body")._fullLayout.scene._scene.camera.view.lastT(),
    position: {CAMERA_POSITION_SCRIPT},
  }});
  let previous = getState();
  while (true) {{
    await new Promise(requestAnimationFrame);
    const current = getState();
    if (current.time > previous.time && `${{current.position}}` === `${{previous.position}}`) return current.position;
    previous = current;
  }}
}}"""


@contextmanager
def start_monitor(daemon, port=0):
    """Run `fetaltrack monitor` for `daemon` on `port`, and yield its process and its actual port."""
    addresses = "--poses", daemon.addresses["poses"], "--images", daemon.addresses["images"]
    addresses += "--control", daemon.addresses.get("control", "unused")
    command = [sys.executable, "-m", "fetaltrack.tools.cli", "monitor", *addresses, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(int(match[1]) for line in process.stderr if (match := re.search(r":(\d+)/$", line)))
        finally:
            process.kill()


@pytest.fixture(scope="module")
def services():
    """A daemon, the process of its monitor, and the monitor's port."""
    with LocalDaemon("--images", ANY_PORT, "--control", ANY_PORT) as daemon, start_monitor(daemon) as (process, port):
        yield daemon, process, port


def open_monitor(page, port):
    """Load the monitor at `port`, unless the shared `page` already shows it."""
    if page.url != (url := f"http://127.0.0.1:{port}/"):
        page.goto(url)


@pytest.fixture
def display_volume(services, page, sample):
    """Open the monitor of a reset daemon. Return a function that sends a volume and waits until it is drawn."""
    daemon, _, port = services
    send_control(Control("reset"), daemon.addresses["control"])
    open_monitor(page, port)
    expect(page.locator("#volume-label")).to_be_empty()
    expect(page.locator("#status-items")).to_contain_text("slices")  # the plan appears with the first status message

    def send_and_wait(index, volume=sample[0], series=SERIES_NAME_WITH_MARKUP, **changes):
        daemon.track_volume(replace(volume, series=series, index=index, tr_s=300, **changes))
        expect(page.locator("#volume-label")).to_have_text(f"{series}, volume {index}")

    return send_and_wait


def drag_with_mouse(page, x, y):
    page.mouse.down()
    page.mouse.move(x + 60, y + 20, steps=3)
    page.mouse.up()


def scroll_mouse_wheel(page, x, y):
    page.mouse.wheel(0, 400)


def drag_with_touch(page, x, y):
    session = page.context.new_cdp_session(page)
    events = ("touchStart", [x]), ("touchMove", [x + 20]), ("touchMove", [x + 50]), ("touchEnd", [])
    for event_type, x_positions in events:
        touch_points = [{"x": touch_x, "y": y} for touch_x in x_positions]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touch_points})


def wait_for_camera_position(page):
    """Return the camera position, in thousandths of a scene unit, once the camera has stopped moving."""
    page.wait_for_function("getCamera()")
    return page.evaluate(WAIT_FOR_CAMERA_SCRIPT)


def test_camera_persists_across_volumes_and_resets_for_a_new_fetus(display_volume, page):
    initial_positions = []
    for series in "first", "second":
        display_volume(0, series=series)
        position = wait_for_camera_position(page)
        initial_positions.append(position)
        for index, perform_gesture in enumerate([drag_with_mouse, scroll_mouse_wheel, drag_with_touch], 1):
            box = page.locator("#body").bounding_box()
            centre = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
            page.mouse.move(*centre)
            perform_gesture(page, *centre)
            page.wait_for_function(f"(previous) => String({CAMERA_POSITION_SCRIPT}) !== String(previous)", arg=position)
            position = wait_for_camera_position(page)
            display_volume(index, series=series)
            assert wait_for_camera_position(page) == position, perform_gesture
    assert initial_positions[0] == initial_positions[1]


def test_new_patient_with_the_same_series_name_clears_images_and_charts(display_volume, page, frames):
    image_script = "document.querySelector('figure canvas').toDataURL()"
    display_volume(0)
    display_volume(1)
    first_patient_image = page.evaluate(image_script)
    display_volume(0, frames[0][0])
    display_volume(1, frames[0][0])
    assert page.evaluate(image_script) != first_patient_image
    first_displacement_mm, second_displacement_mm = page.evaluate("getChartElements()[0].data[0].y")
    assert first_displacement_mm is None
    assert second_displacement_mm < 1


def test_header_shows_whether_slices_are_usable(display_volume, services, page, sample):
    daemon = services[0]
    header = page.locator("#state")
    display_volume(0)
    expect(header).to_have_text("slices usable")
    expect(page.locator("#planes figure")).to_have_count(10)

    send_control(Control("plan", Plan("coronal", count=24)), daemon.addresses["control"])
    expect(header).to_have_text("no slices")
    expect(page.locator("#status-items")).to_contain_text("24 coronal slices of 3 mm on the head")

    display_volume(1, data=np.zeros_like(sample[0].data))
    expect(header).to_have_text("slices held")
    expect(page.locator("#detail")).to_contain_text("no fetus")
    expect(page.locator("#planes figcaption").first).to_have_text("Full field of view, axial")
    display_volume(2)
    expect(header).to_have_text("slices usable")

    send_control(Control("reset"), daemon.addresses["control"])
    expect(header).to_have_text("scanner idle")
    expect(page.locator("figure")).to_have_count(0)

    display_volume(0)
    with zmq.Context() as context, context.socket(zmq.XPUB) as raw_socket:  # `Sender` would reject this volume
        raw_socket.connect(daemon.addresses["volumes"])
        raw_socket.recv()
        raw_socket.send(encode_message(replace(sample[0], series="next", gestational_weeks=3)))
        assert isinstance(daemon.receive_reply(), Error)
    expect(header).to_have_text("volume refused")
    expect(page.locator("#body")).to_be_hidden()


def test_head_only_volume_shows_an_estimated_body_in_a_narrow_window(display_volume, page, sample):
    volume, truth_mm = sample
    positions_mm = transform_points(volume.lps_from_voxel, np.moveaxis(np.indices(volume.data.shape), 0, -1))
    is_near_brain = np.linalg.norm(positions_mm - truth_mm[-1], axis=-1) < 60
    page.set_viewport_size({"width": 600, "height": 900})
    display_volume(0, data=volume.data * is_near_brain)
    page.get_by_role("button", name="left knee").click()
    expect(page.locator("#selected-keypoint")).to_contain_text("left knee: estimated, confidence 0.")
    expect(page.locator("#inspector-planes figure")).to_have_count(3)
    face_counts = dict(page.evaluate("getElement('body').data.slice(1).map((trace) => [trace.name, trace.i.length])"))
    assert 0 < face_counts["detected"] < face_counts["estimated"]
    assert page.evaluate("document.documentElement.scrollWidth") == 600
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert page.evaluate("scrollY") > 100
    assert page.locator("header").bounding_box()["y"] == 0


def test_displayed_command_selects_a_twin(display_volume, page, sample, run_in_process):
    data = np.concatenate([sample[0].data[:FETUS_WIDTH_VOXELS]] * 2)
    display_volume(0, data=data)
    expect(page.locator("#state")).to_have_text("choose a twin")
    expect(page.locator("#heads h2")).to_have_text(["Not followed", "Not followed"])
    expect(page.locator("#heads figure circle")).to_have_count(2)
    program, *arguments = shlex.split(page.locator("#heads code").last.inner_text())
    assert program == "fetaltrack"
    run_in_process(*arguments)
    expect(page.locator("#heads h2")).to_have_text(["Followed", "Not followed"])
    display_volume(1, data=data)
    expect(page.locator("#state")).to_have_text("slices usable")
    expect(page.locator("#heads code")).to_have_count(1)
    brain_mm = page.evaluate("displayed.scene.keypointsMm.at(-1)")
    np.testing.assert_allclose(brain_mm, np.array(arguments[-3:], float), atol=8)


@pytest.fixture
def scripted(services, page, monitor_state, tracker, sample):
    """A `ScriptedDaemon` whose messages the shared page displays, at the time of that daemon's clock."""

    def handle_message(message, now_s):
        reply, volume = (None, message) if isinstance(message, Volume) else (message, None)
        monitor_state.handle_messages(reply, volume, now_s)

    def serve_state(route):
        route.fulfill(json=monitor_state.build_page_state(route.request.url.partition("=")[2], daemon.now_s))

    daemon = ScriptedDaemon(tracker, sample[0], handle_message)
    open_monitor(page, services[2])
    page.route("**/state?*", serve_state)
    yield daemon
    page.unroute_all(behavior="wait")


def expect_page(page, state, volume_label, slice_colour):
    """Wait for the headline `state` with `volume_label`, then assert the colour of the slices in the 3D view."""
    expect(page.locator("#state")).to_have_text(state)
    expect(page.locator("#volume-label")).to_have_text(volume_label)
    assert page.evaluate(SLICE_COLOUR_SCRIPT) == slice_colour


def test_header_and_scene_change_together(scripted, page):
    scripted.track_volume("first", 0)
    expect_page(page, "slices usable", "first, volume 0", colours.USABLE)
    page.evaluate(RECORD_FRAMES_SCRIPT)
    scripted.track_volume("second", 0, queued_s=3)
    expect_page(page, "slices late", "second, volume 0", colours.UNUSABLE)
    assert set(page.evaluate("recordedFrames")) <= {"slices usable|first, volume 0", "slices late|second, volume 0"}

    scripted.track_volume("second", 1)
    scripted.track_volume("first", 1)  # a delayed volume of the previous patient
    expect(page.locator("#status-items")).to_contain_text("1 refused")
    expect_page(page, "slices usable", "second, volume 1", colours.USABLE)

    scripted.refuse_volume("second", 0)  # the next patient, under the same name
    expect_page(page, "volume refused", "", None)
    expect(page.locator("figure, #charts > div")).to_have_count(0)
    scripted.advance_clock(20)
    expect_page(page, "scanner idle", "", None)
    expect(page.locator("#detail")).to_contain_text("gestational_weeks")


def test_stale_information_is_removed_or_marked(scripted, page):
    scripted.track_volume("s", 0)
    scripted.daemon.handle_command(Control("plan", Plan("coronal")))
    scripted.advance_clock(0)
    expect_page(page, "no slices", "s, volume 0", None)

    scripted.track_volume("s", 1, queued_s=3)
    scripted.advance_clock(8)
    expect_page(page, "scanner idle", "s, volume 1", colours.NEUTRAL)
    expect(page.locator("#detail")).to_contain_text("missed the deadline")
    expect(page.locator("main")).to_have_css("opacity", "1")
    expect(page.locator("#status-items")).to_contain_text("usable minutes")
    expect(page.locator("#status-items")).to_contain_text("framewise displacement 0.")

    scripted.now_s += 4
    expect_page(page, "daemon offline", "s, volume 1", colours.NEUTRAL)
    expect(page.locator("#status-items li")).to_have_count(0)


@pytest.mark.parametrize(
    ("lost_index", "state", "severity", "first_stack"),
    [(None, "plan complete", "ok", "top: 1 of 1 slices accepted, complete"),
     (1, "plan incomplete", "error", "top: 0 of 1 slices accepted, reacquisition limit reached")],
)  # fmt: skip
def test_result_of_a_plan_is_shown_and_does_not_expire(
    scripted, page, sample, lost_index, state, severity, first_stack
):
    plan = Plan(count=1, spare_share=0, stacks=({"name": "top"}, {"name": "side", "orientation": "sagittal"}))
    scripted.daemon.handle_command(Control("plan", plan))
    for index in range(5):
        scripted.track_volume("s", index, data=sample[0].data * (index != lost_index))
        if scripted.poses[-1].stack and scripted.poses[-1].stack.state in ("complete", "spent"):
            break
        scripted.request_slice()
    scripted.advance_clock(30)
    expect(page.locator("#state")).to_have_text(state)
    expect(page.locator("body")).to_have_attribute("data-severity", severity)
    expect(page.locator("#status-items")).to_contain_text(first_stack)
    expect(page.locator("#status-items")).to_contain_text("stack 2 of 2, side: 1 of 1 slices accepted, complete")


def test_phantom_mode_is_the_headline_with_its_slices_and_motion(scripted, page, tracker):
    tracker.is_phantom_mode = True
    lps_from_voxel = make_centred_grid(np.zeros(3), SHAPE, VOXEL_MM)
    for index in range(2):
        data = render_phantom(make_affine(np.eye(3), np.array([4.0 * index, 0, 0])), lps_from_voxel, seed=index)
        scripted.track_volume("p", index, data=data, lps_from_voxel=lps_from_voxel)
    expect(page.locator("#volume-label")).to_have_text("p, volume 1")
    expect(page.locator("#state")).to_have_text("phantom mode")
    expect(page.locator("body")).to_have_attribute("data-severity", "phantom")
    expect(page.locator("#status-items li").first).to_have_text("slices usable")
    expect(page.locator("#planes .slice")).to_have_count(3 * 7)
    expect(page.locator("#planes .slice").first).to_have_css("stroke", "rgb(217, 70, 239)")
    translations_mm = page.evaluate("getChartElements()[0].data.map(({ y }) => y[1])")
    np.testing.assert_allclose(translations_mm, [4, 0, 0], atol=0.3)


def test_missing_key_is_not_shown_as_an_offline_daemon(page, body, tmp_path, caplog):
    create_keys(tmp_path / "daemon", tmp_path / "client")
    stop_event = Event()
    caplog.set_level("INFO", "fetaltrack")
    with zmq.Context() as context, context.socket(zmq.PUB) as publisher:
        configure_curve_server(publisher, tmp_path / "daemon")
        publisher.bind(ANY_PORT)
        address = publisher.last_endpoint.decode()
        thread = Thread(target=serve_monitor, args=(address, address, address, None, 0, body, stop_event))
        thread.start()
        try:
            while thread.is_alive() and not (match := re.search(r"http://\S+", caplog.text)):
                stop_event.wait(0.02)
            page.goto(match[0])
            expect(page.locator("#state")).to_have_text("access denied")
            expect(page.locator("#detail")).to_contain_text("--keys")
        finally:
            stop_event.set()
            thread.join()


@pytest.mark.parametrize(("host_header", "expected_status"), [("localhost", 200), ("elsewhere.example", 403)])
def test_only_loopback_host_headers_are_accepted(services, host_header, expected_status):
    connection = HTTPConnection("127.0.0.1", services[2])
    connection.request("GET", "/state", headers={"Host": host_header})
    with connection.getresponse() as response:
        assert response.status == expected_status


def test_suspended_monitor_does_not_block_the_daemon(services, sample):
    daemon, monitor_process, _ = services
    monitor_process.send_signal(signal.SIGSTOP)
    try:
        for index in range(25):
            pose, _ = daemon.track_volume(replace(sample[0], series="frozen", index=index))
            assert pose.head.valid
    finally:
        monitor_process.send_signal(signal.SIGCONT)


def test_header_shows_whether_the_monitor_or_the_daemon_is_offline(page):
    header = page.locator("#state")
    with LocalDaemon("--images", ANY_PORT) as daemon:
        with start_monitor(daemon) as (_, port):
            page.goto(f"http://127.0.0.1:{port}/")
            expect(header).to_have_text("scanner idle")
        expect(header).to_have_text("monitor offline")
        with start_monitor(daemon, port):
            expect(header).to_have_text("scanner idle")
            daemon.process.kill()
            expect(header).to_have_text("daemon offline")


@pytest.fixture
def monitor_state(body):
    return MonitorState(SceneBuilder(body))


@pytest.fixture(scope="module")
def pose(loaded_tracker, sample):
    loaded_tracker.reset()
    return loaded_tracker.step(sample[0])


def test_late_or_expired_prescription_is_not_shown_as_usable(monitor_state, pose):
    def get_header_state(now_s):
        monitor_state.handle_messages(STATUS, None, now_s)
        return monitor_state.build_page_state("", now_s)["header"].state

    monitor_state.handle_messages(pose, None, now_s=10)
    assert [get_header_state(now_s) for now_s in (12, 13, 16)] == ["slices usable", "slices expired", "scanner idle"]
    late_pose = replace(pose, prescription=replace(pose.prescription, valid=False, state="late"))
    monitor_state.handle_messages(late_pose, None, now_s=20)
    assert get_header_state(20) == "slices late"


def test_pose_is_displayed_only_with_its_own_image(monitor_state, pose, sample, frames):
    other_volume = replace(frames[0][0], series=pose.series, index=pose.index)
    monitor_state.handle_messages(pose, other_volume, now_s=10)
    assert "scene" not in monitor_state.build_page_state("", now_s=10)
    monitor_state.handle_messages(None, None, now_s=12)
    assert "atlas" not in monitor_state.build_page_state("", now_s=12)["scene"]
    monitor_state.handle_messages(None, sample[0], now_s=12)
    assert "atlas" in monitor_state.build_page_state("", now_s=12)["scene"]


def test_status_items_list_faults_and_stack_progress(monitor_state, pose):
    stack = StackProgress(30, 12, 14, "acquire", to_repeat=(3, 9))
    monitor_state.handle_messages(decode_reply(encode_message(replace(pose, stack=stack))), None, now_s=10)
    monitor_state.handle_messages(Error("the disk is full", code="recording_stopped"), None, now_s=10)
    monitor_state.handle_messages(replace(STATUS, skipped=4, recording="failed", stack=stack), None, now_s=10)
    header = monitor_state.build_page_state("", now_s=10)["header"]
    assert header.state == "slices usable"
    assert {text: is_alarm for text, is_alarm in header.items if "usable minutes" not in text} == {
        "recording failed": True,
        "4 skipped since the daemon started": True,
        "12 of 30 slices accepted": False,
        "2 to reacquire: 3, 9": False,
    }
