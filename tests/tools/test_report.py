"""Browser tests of the report of a recording with two series and a custom body model, and of other inputs."""

import re
from contextlib import closing
from dataclasses import replace
from io import StringIO
from unittest.mock import Mock

import numpy as np
import pytest
from playwright.sync_api import expect
from scipy.io import savemat
from scipy.ndimage import map_coordinates
from scripted_daemon import ScriptedDaemon

from fetaltrack.proto import Control, Plan, Pose, Refused
from fetaltrack.proto.transforms import transform_points
from fetaltrack.tools.analysis.movement import kinematics
from fetaltrack.tools.io.recording import RecordingFile
from fetaltrack.tools.skeletons.pose_table import build_pose_tables
from fetaltrack.tools.viewer import report as report_module
from fetaltrack.tools.viewer.lateness import apply_deadline, is_late
from fetaltrack.tools.viewer.overlay import DISPLAY_WINDOW
from fetaltrack.tools.viewer.report import MAX_POSE_COUNT, write_report
from fetaltrack.tools.viewer.report_inputs import ReportEntry, ReportInput
from fetaltrack.tools.viewer.voxel_atlas import encode_voxel_atlas
from fetaltrack.tracker import Tracker
from fetaltrack.tracker.image.bias_field import correct_bias_field
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.service.recorder import Recorder

SERIES_NAME_WITH_MARKUP = "</script><b>Ünï & $data"
STOP_CLOCK_SCRIPT = """() => {
  const original = { getTime: Date.prototype.getTime, setTimeout, clearTimeout };
  const stoppedAt = Date.now() + 1000;
  const timers = new Map();
  let timerCount = 0;
  Date.prototype.getTime = () => stoppedAt;
  window.setTimeout = (...timer) => timers.set(--timerCount, timer) && timerCount;
  window.clearTimeout = (id) => timers.delete(id);
  window.resumeClock = () => {
    Date.prototype.getTime = original.getTime;
    Object.assign(window, { setTimeout: original.setTimeout, clearTimeout: original.clearTimeout });
    for (const timer of timers.values()) setTimeout(...timer);
  };
}"""
A4_CONTENT_WIDTH_PIXELS = (210 - 2 * 12) * 96 / 25.4


@pytest.fixture(scope="module")
def live_run(tmp_path_factory, sample, body, loaded_tracker):
    """The directory that contains the recording `run`, and the daemon that recorded it with a deadline of 1.5 s.

    The first series is motion-free in volumes 0 to 2 and late in volume 2. It skips volume 3, is lost in volume 5,
    refuses volume 6 and skips volume 7. The second series is lost in volume 0, and acquires one of two slices.
    """
    directory = tmp_path_factory.mktemp("report")
    custom_body = replace(body, v_template=1.05 * body.v_template)
    tracker = Tracker(loaded_tracker.networks, loaded_tracker.manifest, custom_body)
    volume = replace(sample[0], gestational_weeks=24)
    with closing(Recorder(directory / "run", {"deadline_s": 1.5, "body": custom_body.to_bytes()})) as recorder:
        scripted = ScriptedDaemon(tracker, volume, recorder=recorder, deadline_s=1.5)
        for index, queued_s in enumerate([0.1, 0.6, 1.8]):
            scripted.track_volume(SERIES_NAME_WITH_MARKUP, index, queued_s)
        scripted.queue_volume(SERIES_NAME_WITH_MARKUP, 3)
        scripted.track_volume(SERIES_NAME_WITH_MARKUP, 4)
        scripted.track_volume(SERIES_NAME_WITH_MARKUP, 5, data=0 * volume.data)
        scripted.refuse_volume(SERIES_NAME_WITH_MARKUP, 6)
        scripted.queue_volume(SERIES_NAME_WITH_MARKUP, 7)
        scripted.track_volume("second", 0, data=0 * volume.data)
        scripted.daemon.handle_command(Control("plan", Plan("coronal", count=2)))
        scripted.track_volume("second", 1)
        scripted.request_slice()
        scripted.track_volume("second", 2)
    return directory, scripted


@pytest.fixture(scope="module")
def report_directory(live_run, fetaltrack):
    """The directory of `live_run`, with the recording's report `report.html`."""
    directory, _ = live_run
    fetaltrack("report", directory / "run", "--out", directory / "report.html")
    return directory


@pytest.fixture
def report(page, report_directory):
    """The shared page with the recording's report, showing its first volume without a zoom."""
    if page.url != (url := (report_directory / "report.html").as_uri()):
        page.goto(url)
    page.evaluate("pageLoaded.then(() => { zoom = {}; return showEntry(0); })")
    expect(page.locator("#planes figure")).to_have_count(10)
    return page


def zoom_first_chart(page):
    """Drag across the third quarter of the first chart, and return a position in that chart's plot area."""
    plot_area = page.locator("#charts .nsewdrag").first
    plot_area.evaluate("(element) => element.scrollIntoView({ block: 'center' })")
    box = plot_area.bounding_box()
    centre_y = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + box["width"] / 2, centre_y)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 3 / 4, centre_y, steps=3)
    page.mouse.up()
    page.wait_for_function("getChartElements().at(-1).layout.xaxis.range[0] > 0")
    return box["x"] + box["width"] / 3, centre_y


def get_table_rows(page, caption, series_index=0):
    """Return the cell texts of the table with `caption` in the series `series_index`."""
    table = page.locator("#tables section").nth(series_index).locator(f"table:has(caption:has-text('{caption}'))")
    return [row.split("\t") for row in table.locator("tbody tr").all_inner_texts()]


def test_each_series_lists_its_events_and_a_click_shows_the_volume(report):
    expect(report.locator("#tables h2")).to_have_text([f"1. {SERIES_NAME_WITH_MARKUP}", "2. second"])
    assert [row[:3] for row in get_table_rows(report, "Events")] == [
        ["head still", "0 to 2", "0.0 s"],
        ["late", "2", "4.0 s"],
        ["skipped", "3", "6.0 s"],
        ["lost", "5", "10.0 s"],
        ["refused", "6", "12.0 s"],
        ["skipped", "7", "14.0 s"],
    ]
    assert [row[:2] for row in get_table_rows(report, "Events", series_index=1)] == [["lost", "0"]]
    report.get_by_role("row", name="lost 5").click()
    expect(report.locator("#volume-label")).to_have_text(f"{SERIES_NAME_WITH_MARKUP}, volume 5")
    expect(report.locator("#detail")).to_contain_text("no fetus")
    expect(report.locator("#planes figure")).to_have_count(3)
    report.locator("#slider").fill("3")
    expect(report.locator("#detail")).to_contain_text("skipped this volume")


def test_counts_are_those_of_the_daemon(report, live_run):
    _, scripted = live_run
    status = scripted.daemon.get_status()
    late_count = sum(pose.prescription.state == "late" for pose in scripted.poses)
    expected_counts = [status.received, status.tracked, status.skipped, status.refused, late_count]
    assert expected_counts == [11, 8, 2, 1, 1]
    expect(report.locator("#daemon-counts td")).to_have_text([str(count) for count in expected_counts])

    first, second = (dict(get_table_rows(report, "Volumes", series_index)) for series_index in range(2))
    labels = "total", "skipped", "refused", "late, at a deadline of 1.5 s"
    totals = [int(first[label]) + int(second.get(label, 0)) for label in labels]
    assert totals == [status.received, status.skipped, status.refused, late_count]
    assert second["usable minutes"] == f"{status.usable_minutes:.2f}"
    assert get_table_rows(report, "Stacks", 1)[0][:2] == ["coronal", f"{status.stack.accepted} of 2"]


def test_late_volume_is_red_with_its_reason_and_above_the_deadline(report):
    report.locator("#slider").fill("2")
    expect(report.locator("#state")).to_have_text("late")
    expect(report.locator("body")).to_have_attribute("data-severity", "error")
    expect(report.locator("#detail")).to_contain_text("deadline of 1.5 s, with a latency of 1800 ms")
    latency, deadline, late = report.evaluate("getChartElements().at(-1).data")
    assert latency["x"] == [0, 2, 4, 6, 8, 10, 12, 14]
    assert latency["y"] == [100, 600, 1800, None, 100, 100, None, None]
    assert set(deadline["y"]) == {1500}
    assert late["y"] == [None, None, 1800, *[None] * 5]
    assert " ms " in latency["hovertemplate"]


@pytest.mark.parametrize(("deadline_s", "late_indices"), [(None, [2]), (0.5, [1, 2]), (2, []), (0.05, [0, 1, 2, 4])])
def test_deadline_option_changes_which_valid_prescriptions_are_late(live_run, deadline_s, late_indices):
    poses = [apply_deadline(pose, deadline_s) for pose in live_run[1].poses[:5]]
    assert [pose.index for pose in poses if is_late(pose)] == late_indices
    assert [pose.prescription.valid for pose in poses] == [index not in (*late_indices, 5) for index in (0, 1, 2, 4, 5)]


def test_charts_zoom_together_and_a_double_click_keeps_the_volume(report):
    position = zoom_first_chart(report)
    np.testing.assert_allclose(report.evaluate("getChartElements().at(-1).layout.xaxis.range"), [7, 11], atol=0.1)
    # The page's clock is stopped, so that the two clicks form a double click on a machine of any speed.
    report.evaluate(STOP_CLOCK_SCRIPT)
    report.mouse.dblclick(*position)
    report.evaluate("resumeClock()")
    report.wait_for_function("getChartElements().at(-1).layout.xaxis.range[0] < 0")
    report.evaluate("new Promise((resolve) => setTimeout(resolve, 2 * DOUBLE_CLICK_INTERVAL_MS))")
    expect(report.locator("#slider")).to_have_value("0")


def test_arrow_keys_step_through_a_skipped_volume_without_moving_the_charts(report):
    report.get_by_role("button", name="left knee").focus()
    offsets = set()
    for index in range(1, 6):
        report.keyboard.press("ArrowRight")
        expect(report.locator("#volume-label")).to_contain_text(f"volume {index}")
        offsets.add(report.evaluate("getElement('charts').offsetTop"))
    assert len(offsets) == 1
    report.keyboard.press("ArrowLeft")
    expect(report.locator("#volume-label")).to_contain_text("volume 4")


def test_inspector_shows_a_keypoint_and_grey_levels_match_the_volume(report, sample):
    volume, truth_mm = sample
    report.get_by_role("button", name="right eye").click()
    expect(report.locator("#selected-keypoint")).to_contain_text("right eye: detected, confidence")
    expect(report.locator("#inspector-planes figure").first.locator("span")).to_have_text(["R", "L"])

    points_mm = np.random.default_rng(0).normal(truth_mm[-1], 25, (200, 3))
    image = correct_bias_field(Image(volume.data, volume.lps_from_voxel))
    voxel_coordinates = transform_points(np.linalg.inv(image.lps_from_voxel), points_mm)
    expected_levels = np.interp(map_coordinates(image.data, voxel_coordinates.T, order=1), DISPLAY_WINDOW, (0, 255))
    actual_levels = report.evaluate("(points) => points.map(displayed.sampleGreyLevel)", points_mm.tolist())
    assert np.median(np.abs(actual_levels - expected_levels)) < 5


def test_measurements_use_masks_and_the_recorded_body_model(report):
    expect(report.locator("#body canvas").first).to_be_visible()
    measurements = {name: value for name, value, *_ in get_table_rows(report, "Measurements")}
    assert re.fullmatch(r"[5-8]\d\.\d mm", measurements["femur length"])
    assert 200 < float(measurements["head circumference"].removesuffix(" mm")) < 330


def test_measurements_are_compared_with_the_stated_age(report):
    expect(report.locator("caption", has_text="Measurements").first).to_have_text("Measurements at 24.0 weeks")
    _, value, _, expected, comment = get_table_rows(report, "Measurements")[3]
    assert float(value.split()[0]) > float(expected.split()[2])  # the simulated fetus is older than the stated age
    assert "above the expected range" in comment
    expect(report.locator("tr.alarm", has_text="femur length").first).to_be_visible()


@pytest.mark.parametrize(("shift_voxels", "is_corrupted"), [(0, False), (2, True)])
def test_interleave_motion_in_a_single_scan_is_detected(tracker, sample, shift_voxels, is_corrupted):
    data = sample[0].data.astype(np.float32)
    data[:, :, 1:-1:2] = np.roll(data[:, :, :-2:2] + data[:, :, 2::2], shift_voxels, axis=0) / 2
    pose = tracker.step(replace(sample[0], data=data))
    assert ReportEntry(pose).build_observation().is_motion_corrupted == is_corrupted


def test_model_option_is_refused_for_a_recording(report_directory, run_in_process, tmp_path):
    arguments = "report", report_directory / "run", "--model", tmp_path, "--out", tmp_path / "report.html"
    assert "--model and --plan do not apply" in run_in_process(*arguments, status=1).stderr


def test_layout_has_no_overlap_in_a_narrow_window_or_on_a4(report):
    def check_layout(chart_selector, chart_count, max_width_pixels):
        boxes = report.locator(f"{chart_selector} .main-svg:first-child, table").evaluate_all(
            """(elements) => elements.map((element) => element.getBoundingClientRect())
                .map(({ top, bottom, right }) => [top, bottom, right])"""
        )
        tops, bottoms, rights = np.transpose(boxes)
        assert len(boxes) == chart_count + 10
        assert rights.max() <= max_width_pixels
        assert np.all(tops[1:] >= bottoms[:-1] - 1)

    report.set_viewport_size({"width": 600, "height": 900})
    report.wait_for_function("getChartElements().every((chart) => chart.layout.width < 600)")
    check_layout("#charts", 5, 600)
    report.set_viewport_size({"width": 1600, "height": 900})
    report.emulate_media(media="print")
    report.evaluate("dispatchEvent(new Event('beforeprint'))")
    check_layout(".printed", 2 * 5, A4_CONTENT_WIDTH_PIXELS)
    expect(report.locator(".printed figure:visible")).to_have_count(2 * 10)
    assert re.search(rb"/MediaBox \[0 0 59[45][.0-9]* 84[12]", report.pdf(prefer_css_page_size=True))


def test_poses_of_another_body_model_are_not_measured_silently(page, report_directory, run_in_process, tmp_path):
    poses_path = tmp_path / "poses.jsonl"
    replay_summary = run_in_process("replay", report_directory / "run", "--out", poses_path).stderr
    assert "0 differ in status" in replay_summary
    assert "0.00 mm at most" in replay_summary
    poses_path.write_text(poses_path.read_text().splitlines()[0])
    assert "another body model" in run_in_process("measure", poses_path).stderr

    run_in_process("report", poses_path, "--deadline", 0.001, "--out", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#note")).to_contain_text("--body")
    expect(page.locator("#tables")).to_contain_text("Not measured: the poses were fitted with another body model")
    assert get_table_rows(page, "Measurements") == []
    assert dict(get_table_rows(page, "Volumes"))["late, at a deadline of 0.001 s"] == "1"
    expect(page.locator("#charts > div")).to_have_count(0)  # a single volume has nothing to chart


def test_mat_file_has_its_own_movement_and_fitted_poses_are_called_smoothed(page, sample, run_in_process, tmp_path):
    shifts_mm = np.outer([0, 0, 9, 9, 9, 39, 39, 39, 57], [0, 0, 1])
    keypoints_mm = sample[1][:15] - sample[1].min(0) + 30 + shifts_mm[:, None]
    savemat(tmp_path / "labels.mat", {"joint_coord": keypoints_mm.transpose(0, 2, 1)[:, [1, 0, 2]] / 3 + 1})
    run_in_process("report", tmp_path / "labels.mat", "--tr", 2, "--out", tmp_path / "labels.html")
    page.goto((tmp_path / "labels.html").as_uri())
    expect(page.locator("#body canvas").first).to_be_visible()

    def get_movement_sizes():
        return [row[4] for row in get_table_rows(page, "Events") if row[0] == "movement"]

    assert get_movement_sizes() == ["9.0 mm", "30.0 mm", "18.0 mm"]
    page.get_by_role("button", name="size").click()
    assert get_movement_sizes() == ["30.0 mm", "18.0 mm", "9.0 mm"]
    assert get_table_rows(page, "Measurements")[0][1::3] == ["not measured", "requires images or masks"]
    expect(page.locator("#tables")).not_to_contain_text("smoothed")

    assert "smoothed" in run_in_process("fit", tmp_path / "labels.mat", "--out", tmp_path / "fit.jsonl").stderr
    run_in_process("report", tmp_path / "fit.jsonl", "--tr", 2, "--out", tmp_path / "fit.html")
    page.goto((tmp_path / "fit.html").as_uri())
    assert {row[3] for row in get_table_rows(page, "Movement of smoothed keypoints")} == {"none/none"}


def test_pose_limit_is_checked_before_any_entry_is_read(body):
    entries = map(pytest.fail, ["an entry was read"])
    with pytest.raises(Refused, match=f"at most {MAX_POSE_COUNT}"):
        write_report(StringIO(), ReportInput(entries, MAX_POSE_COUNT + 1, build_pose_tables), body, None, None)


@pytest.mark.parametrize(("pose_count", "has_movement_table"), [(1, False), (3, True)])
def test_keypoints_are_repaired_once_per_series(report_directory, body, monkeypatch, pose_count, has_movement_table):
    repair_spy = Mock(wraps=kinematics.repair_keypoints_mm)
    for module in kinematics, report_module:
        monkeypatch.setattr(module, "repair_keypoints_mm", repair_spy)
    [recording_path] = (report_directory / "run").iterdir()
    poses = [message for message in RecordingFile(recording_path) if isinstance(message, Pose)]
    html = StringIO()
    report_input = ReportInput(map(ReportEntry, poses[:pose_count]), pose_count, build_pose_tables)
    write_report(html, report_input, body, tr_s=2, weeks=None)
    assert repair_spy.call_count == 1
    assert ("Movement, left/right" in html.getvalue()) == has_movement_table


def test_downsampled_atlas_is_aligned_with_the_full_resolution_one(sample):
    volume, truth_mm = sample
    full, downsampled = (encode_voxel_atlas(volume, truth_mm, is_downsampled) for is_downsampled in (False, True))
    full_voxel, downsampled_voxel = (
        np.array(atlas["voxelFromLps"]) @ [*truth_mm[-1], 1] for atlas in (full, downsampled)
    )
    np.testing.assert_allclose(full_voxel, 2 * downsampled_voxel + 0.5, atol=1e-2)
    assert len(downsampled["webp"]) < len(full["webp"]) / 3
