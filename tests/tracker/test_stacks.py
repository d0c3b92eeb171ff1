"""Slice-by-slice acquisition: the scheduler, the pull records, the example clients and the Siemens geometry."""

import csv
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pull_harness import PullHarness
from scipy.spatial.transform import Rotation

from fetaltrack.proto import Control, Plan, send_control
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.proto.keypoints import BRAIN
from fetaltrack.proto.pull import next_slice, pull
from fetaltrack.proto.siemens import compute_phase_direction, siemens_slice
from fetaltrack.proto.transforms import compute_lps_from_head, compute_rotation_angle_deg, make_affine
from fetaltrack.tools.evaluation.head_motion import simulate_head_motion
from fetaltrack.tools.io.plans import read_plan
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.slices.scheduler import SliceScheduler, StackTarget

CLIENTS_DIRECTORY = Path(__file__).parents[2] / "clients"
C_SOURCES = [CLIENTS_DIRECTORY / name for name in ("examples/haste.c", "c/fetaltrack.c", "c/siemens/siemens.c")]
C_FLAGS = "-std=c99", "-Wall", "-Wextra", "-Werror"
ORIGIN_MM = 0, 0, 0


def run_scheduler(plan, head_positions_mm):
    """Score and request a slice after each navigator, in which the head is at a position or is None (invalid).

    Return the issued slice number, or the stack state if there is none, for each navigator, and the scored slices.
    """
    scheduler = SliceScheduler(plan)
    issued, acquisitions = [], []
    for index, position_mm in enumerate(head_positions_mm):
        lps_from_head = None if position_mm is None else make_affine(np.eye(3), np.array(position_mm, float))
        acquisitions += scheduler.score_pending_slices(lps_from_head).landed
        result = scheduler.issue_next_slice(
            None if position_mm is None else StackTarget(index, lps_from_head, np.eye(4))
        )
        issued.append(result.state if result.number is None else result.number)
    return issued, acquisitions


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_motion_corrupted_slice_is_reacquired():
    issued, acquisitions = run_scheduler(Plan(count=4), [ORIGIN_MM] * 2 + [(10, 0, 0)] * 4)
    assert issued == [0, 1, 2, 3, 1, "complete"]
    corrupted = acquisitions[1]
    assert (corrupted.accepted, corrupted.miss_mm, corrupted.part_from_slice[0, 3]) == (False, 4, -4)


def test_slices_without_a_following_pose_are_reacquired_up_to_the_limit():
    issued, acquisitions = run_scheduler(Plan(count=4), [ORIGIN_MM, None] * 2 + [ORIGIN_MM] * 4)
    assert issued == [0, "wait", 1, "wait", 2, 3, 0, "spent"]
    assert acquisitions[0].quality == 0


def test_a_slice_acquired_at_the_position_of_a_missing_slice_is_assigned_to_it():
    issued, acquisitions = run_scheduler(Plan(count=3, order="ascending"), [ORIGIN_MM] + [(0, 0, -8)] * 3)
    assert (acquisitions[0].number, acquisitions[0].accepted) == (1, True)
    assert issued == [0, 2, 0, "complete"]


def test_the_c_example_acquires_a_stack_that_replays_and_exports(
    start_daemon_thread, long_tr_volume, run_in_process, tmp_path
):
    subprocess.run(["cc", *C_FLAGS, *C_SOURCES, "-lm", "-o", tmp_path / "haste"], check=True)
    volume = replace(long_tr_volume, series="in c", patient_position="HFS", isocentre_lps_mm=np.array([5.0, 6, 7]))
    c_slices, acquisitions = [], []
    with start_daemon_thread(record=tmp_path / "runs") as daemon:
        send_control(Control("plan", Plan("coronal", count=4)), daemon.addresses["control"], 60)
        command = [tmp_path / "haste", *map(str, parse_tcp_address(daemon.addresses["pull"])), volume.series]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for event, *values in map(str.split, process.stdout):
                if event == "navigator":
                    progress = daemon.track_volume(replace(volume, index=int(values[0])))[0].stack
                    acquisitions += progress.landed if progress else ()
                elif event == "slice":
                    c_slices.append(np.array(values, float))
    assert (process.returncode, len(c_slices), progress.state) == (0, 4, "complete")
    for c_slice, acquisition in zip(c_slices, acquisitions, strict=True):
        _, phase, normal, centre_mm = acquisition.lps_from_slice[:3].T
        python_slice = siemens_slice(centre_mm, phase, normal, volume.isocentre_lps_mm)
        np.testing.assert_allclose(c_slice, np.hstack(python_slice), atol=1e-4)

    run_in_process("replay", tmp_path / "runs", "--out", tmp_path / "a.jsonl", "--export", "slices")
    exported = [(row["series"], float(row["quality"])) for row in read_csv_rows(tmp_path / "a_slices.csv")]
    assert exported == [("in c", acquisition.quality) for acquisition in acquisitions]


def test_the_python_example_completes_a_stack(start_daemon_thread, monkeypatch, capsys):
    def request_slice_with_long_timeout(connection, series, index, timeout_ms, **options):
        return next_slice(connection, series, index, 60_000, **options)

    # With the example's timeout of one TR, a slow machine would miss navigators and acquire different slices.
    monkeypatch.setattr("fetaltrack.proto.pull.next_slice", request_slice_with_long_timeout)
    with start_daemon_thread(deadline_s=600) as daemon:
        send_control(Control("plan", Plan(count=8)), daemon.addresses["control"], 60)
        monkeypatch.setattr(sys, "argv", ["haste.py", daemon.addresses["volumes"], daemon.addresses["pull"]])
        runpy.run_path(str(CLIENTS_DIRECTORY / "examples/haste.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("complete: 8 of 8 slices")


def test_a_request_for_device_axes_is_invalid_if_the_volume_lacks_them(
    shared_daemon, long_tr_volume, connect_to_pull_port
):
    send_control(Control("plan", Plan(count=3)), shared_daemon.addresses["control"], 60)
    shared_daemon.track_volume(long_tr_volume)
    with connect_to_pull_port(shared_daemon) as connection:
        lps_reply = pull(connection, long_tr_volume.series, 0, 0, "lps")
        device_reply = next_slice(connection, long_tr_volume.series, 0, 0, "device")
    assert lps_reply["valid"] and lps_reply["sd_deg"] > 0 and lps_reply["reference_index"] == 0
    assert lps_reply["slice_offsets_mm"][:3].tolist() == [-3, 3, 0]
    assert (device_reply["valid"], device_reply["cause"], device_reply["next_slice"]) == (0, b"no_device_axes", -1)


@pytest.mark.skipif(not shutil.which("x86_64-w64-mingw32-gcc"), reason="needs MinGW")
def test_the_c_client_builds_for_windows(tmp_path):
    subprocess.run(["x86_64-w64-mingw32-gcc", *C_FLAGS, *C_SOURCES, "-lws2_32", "-o", tmp_path / "a.exe"], check=True)


def test_siemens_geometry_matches_real_protocols(public_data):
    protocols = read_csv_rows(public_data / "siemens_orientations.csv")
    matching_count = 0
    for protocol in protocols:
        normal = np.array([float(protocol[f"normal_{axis}"]) for axis in ("sag", "cor", "tra")])
        in_plane_rad = float(protocol["in_plane_rot_rad"])
        phase_axis = {"ROW": "row", "COL": "column"}[protocol["phase_along"]]
        phase = compute_phase_direction(normal, in_plane_rad)
        matching_count += abs(phase @ [float(protocol[f"{phase_axis}_{axis}"]) for axis in "xyz"]) > 0.99999
        converted = siemens_slice(np.zeros(3), phase, -normal, np.zeros(3))
        assert np.cos(converted.in_plane_rad - in_plane_rad) > 0.99999
        assert converted.normal @ normal > 0
    assert (len(protocols), matching_count) == (24, 23)  # one sagittal protocol is listed with both phase axes


def test_slice_times_reveal_a_rotation_halfway_through_an_ascending_volume(tracker, sample):
    volume, true_keypoints_mm = sample
    lps_from_head = compute_lps_from_head(true_keypoints_mm)
    rotation = make_affine(Rotation.from_euler("x", 12, degrees=True).as_matrix(), np.zeros(3))
    motion = lps_from_head @ rotation @ np.linalg.inv(lps_from_head)
    data = simulate_head_motion(Image(volume.data, volume.lps_from_voxel), lps_from_head, 1.0, motion).data
    middle_slice = round(np.linalg.solve(volume.lps_from_voxel, lps_from_head[:, 3])[2])
    data[:, :, :middle_slice] = volume.data[:, :, :middle_slice]
    first_head_pose = tracker.step(volume).head.lps_from_part
    pose = tracker.step(replace(volume, index=1, data=data, slice_times_s=np.linspace(0, 3, data.shape[2])))
    assert pose.head_motion.within_volume_deg == pytest.approx(12, abs=3)
    assert compute_rotation_angle_deg(pose.head.lps_from_part, motion @ first_head_pose) < 3


def test_a_delay_in_milliseconds_is_relative_to_the_time_between_the_navigators():
    scheduler = SliceScheduler(Plan(slice_delay_ms=500))
    scheduler.issue_next_slice(StackTarget(0, np.eye(4), np.eye(4)))
    (acquisition,) = scheduler.score_pending_slices(make_affine(np.eye(3), np.array([10.0, 0, 0])), 5.0).landed
    assert acquisition.miss_mm == pytest.approx(1)


def test_the_c_exam_example_acquires_three_orthogonal_stacks_without_a_series_name(create_tracker, tmp_path):
    subprocess.run(
        ["cc", *C_FLAGS, CLIENTS_DIRECTORY / "examples/exam.c", *C_SOURCES[1:], "-lm", "-o", tmp_path / "exam"],
        check=True,
    )
    tracker = create_tracker()
    tracker.plan = replace(read_plan(CLIENTS_DIRECTORY / "examples/exam.toml"), thickness_mm=20)
    normals = []
    with PullHarness(tracker) as harness:
        command = [tmp_path / "exam", *map(str, harness.start_server()), "1"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as process:
            for event, *values in map(str.split, process.stdout):
                if event == "navigator":
                    harness.send_volume(int(values[0]), "1.2.840", patient_position="HFDL", isocentre_lps_mm=np.ones(3))
                elif event == "slice":
                    normals.append([float(value) for value in values[4:7]])
    assert (process.returncode, event, values) == (0, "complete:", ["3", "stacks"])
    assert normals == [[0, 0, 1]] * 5 + [[0, 1, 0]] * 6 + [[1, 0, 0]] * 5


def test_the_navigator_recovers_a_head_that_is_half_out_of_view(tracker, sample):
    volume, true_keypoints_mm = sample
    brain_mm = true_keypoints_mm[BRAIN]
    border = round(np.linalg.solve(volume.lps_from_voxel, [*brain_mm, 1])[0])
    prescription = tracker.step(replace(volume, data=volume.data[:border])).prescription
    assert (prescription.valid, prescription.cause) == (False, "out_of_view")
    assert np.linalg.norm(prescription.navigator_centre_lps_mm - brain_mm) < 15
