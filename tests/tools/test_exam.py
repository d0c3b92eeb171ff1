"""Whole exams on the virtual scanner, through `bridge mrd --serve`: three HASTE stacks, their export, and EPI runs."""

import csv
import json
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from fetaltrack.proto import Control, Plan, Subscriber, send_control
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.proto.keypoints import BRAIN
from fetaltrack.proto.siemens import compute_phase_direction
from fetaltrack.proto.transforms import (
    LPS_FROM_RAS,
    compute_lps_from_head,
    compute_pose_distance,
    make_affine,
    transform_points,
)
from fetaltrack.tools.cli.replay import run_replay
from fetaltrack.tools.io.plans import read_plan
from fetaltrack.tools.io.recording import RecordingFile
from fetaltrack.tools.local_daemon import ANY_PORT
from fetaltrack.tools.simulation.series import SimulatedSeries
from fetaltrack.tools.simulation.virtual_scanner.haste import SLICE_FROM_PIXEL, TR_S, HasteScanner
from fetaltrack.tools.simulation.virtual_scanner.mrd_client import MrdClient
from fetaltrack.tools.simulation.virtual_scanner.stack_planning import sample_brain_points_mm

CLIENTS_DIRECTORY = Path(__file__).parents[2] / "clients"
# Only a failing test waits this long.
TIMEOUT_S = 120
# Fewer and thicker slices than the example's keep the exam short.
SLICE_COUNT = 7
THICKNESS_MM = 9
# The slice whose signal is lost, counted among all acquired slices. It is near the middle of the first stack.
DARK_SLICE_SERIAL = 4
MAX_NAVIGATOR_COUNT = 60


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Yield the addresses and the recording directory of one command that runs the MRD bridge and the daemon."""
    record_directory = tmp_path_factory.mktemp("runs")
    command = [sys.executable, "-m", "fetaltrack.tools.cli", "bridge", "mrd", "--listen", ANY_PORT, "--serve", "--"]
    command += ["--announce", "--deadline", "600", "--record", record_directory]
    command += [word for port in ("volumes", "poses", "pull", "control") for word in (f"--{port}", ANY_PORT)]
    with ThreadPoolExecutor(1) as pool, subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            bridge_address = next(line for line in process.stderr if "listening at" in line).split()[-1]
            log = pool.submit(process.stderr.read)
            addresses = json.loads(process.stdout.readline())["addresses"]
            yield SimpleNamespace(bridge=bridge_address, record_directory=record_directory, **addresses)
        finally:
            process.terminate()
        assert "stopped:" in log.result(TIMEOUT_S) and "Traceback" not in log.result()
    assert process.returncode == 0


def create_moving_series():
    """Return a simulated fetus that rotates and drifts slowly about its brain, and jerks once."""
    series = SimulatedSeries(1, seed=7)
    keypoints_mm = series.poses_mm[0]
    indices = np.arange(MAX_NAVIGATOR_COUNT)[:, None]
    amplitudes = np.sin(indices / 12) + 0.8 * (indices > 7)
    rotations = Rotation.from_rotvec(amplitudes * [10, -12, 8], degrees=True).as_matrix()
    brain_positions_mm = keypoints_mm[BRAIN] + amplitudes * [7, 5, -8]
    series.poses_mm = (keypoints_mm - keypoints_mm[BRAIN]) @ rotations.mT + brain_positions_mm[:, None]
    return series


def wait_until_command_is_recorded(directory):
    """Wait until the recording in `directory`, which another thread writes, ends with a new plan."""
    deadline_s = time.monotonic() + TIMEOUT_S
    while not getattr([*RecordingFile(next(directory.iterdir()))][-1], "plan", None):
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def scan_until_exit(sequence, scanner, client, subscriber):
    """Play out each navigator and slice that the C program `sequence` requests. Return the poses and its last line."""
    poses = []
    for line in sequence.stdout:
        event, number, *values = line.split()
        if event == "navigator":
            shift_mm = np.nan_to_num(np.array(values, float) - scanner.head_poses[0][:3, 3])
            client.send_navigator(scanner.acquire_navigator(int(number), shift_mm))
            poses.append(next(iter(subscriber)))
        elif event == "slice":
            centre_mm, normal, (in_plane_rad,) = np.split(np.array(values, float), [3, 6])
            phase = compute_phase_direction(normal, in_plane_rad)
            lps_from_slice = make_affine(np.c_[np.cross(phase, normal), phase, normal], centre_mm)
            gain = 0.3 if len(scanner.slices) == DARK_SLICE_SERIAL else 1
            client.send_slice(gain * scanner.acquire_slice(lps_from_slice).pixels, lps_from_slice @ SLICE_FROM_PIXEL)
            print(file=sequence.stdin, flush=True)
    return poses, line


@pytest.fixture(scope="module")
def exam(service, tmp_path_factory):
    """Run clients/examples/exam.c with its plan on a moving fetus, and export the recording's slices."""
    directory = tmp_path_factory.mktemp("exam")
    sources = [CLIENTS_DIRECTORY / name for name in ("examples/exam.c", "c/fetaltrack.c", "c/siemens/siemens.c")]
    subprocess.run(["cc", *sources, "-lm", "-o", directory / "exam"], check=True)
    plan = read_plan(CLIENTS_DIRECTORY / "examples/exam.toml")
    plan = replace(plan, cover_brain=False, count=SLICE_COUNT, thickness_mm=THICKNESS_MM, spare_share=1)
    send_control(Control("plan", plan), service.control, TIMEOUT_S)
    series = create_moving_series()
    scanner = HasteScanner(series)
    command = [directory / "exam", *map(str, parse_tcp_address(service.pull))]
    with (
        Subscriber(service.poses) as subscriber,
        closing(MrdClient(service.bridge, TR_S, "HFDL")) as client,
        subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as sequence,
    ):
        subscriber.receive(TIMEOUT_S)
        poses, last_line = scan_until_exit(sequence, scanner, client, subscriber)
    send_control(Control("plan", Plan()), service.control, TIMEOUT_S)
    wait_until_command_is_recorded(service.record_directory)
    run_replay([service.record_directory], directory / "a.jsonl", export="slices")
    rows = list(csv.DictReader((directory / "a_slices.csv").read_text().splitlines()))
    return SimpleNamespace(
        series=series, scanner=scanner, poses=poses, last_line=last_line, rows=rows, images=directory
    )


def read_nifti(path):
    """Return the voxels of the file `path` and their affine in LPS."""
    image = nibabel.load(path)
    return image.get_fdata(), LPS_FROM_RAS @ image.affine


def read_transform(row, name):
    return np.vstack([[[float(row[f"{name}_{i}{j}"]) for j in range(4)] for i in range(3)], [0, 0, 0, 1]])


def reconstruct_brain(slices, points_mm):
    """Return the intensities at `points_mm` (N, 3), as means of `slices` (pixels, affine) weighted by proximity."""
    weighted_sums, weights = np.zeros((2, len(points_mm)))
    for pixels, head_from_voxel in slices:
        voxels = transform_points(np.linalg.inv(head_from_voxel), points_mm).T
        weight = np.exp(-((voxels[2] * np.linalg.norm(head_from_voxel[:3, 2])) ** 2) / 8) + 1e-30
        weighted_sums += weight * map_coordinates(np.squeeze(pixels), voxels[:2], order=1, mode="nearest")
        weights += weight
    return weighted_sums / weights


def test_c_example_acquires_three_orthogonal_stacks_without_a_series_name(exam):
    assert exam.last_line == "complete: 3 stacks\n"
    assert len(exam.rows) == len(exam.scanner.slices)
    for name, axis in ("transverse", 2), ("coronal", 1), ("sagittal", 0):
        rows = [row for row in exam.rows if name in row["stack_name"] and row["nesvor_file"]]
        true_poses = np.array([exam.scanner.slices[int(row["serial"])].head_from_slice for row in rows])
        assert np.abs(true_poses[:, axis, 2]).min() > np.cos(np.radians(12))
        positions_mm = np.sort(true_poses[:, axis, 3])
        assert np.diff(positions_mm) == pytest.approx([THICKNESS_MM] * (SLICE_COUNT - 1), abs=3)


def test_look_ahead_changes_no_exported_slice(exam, service, tmp_path):
    run_replay([service.record_directory], tmp_path / "a.jsonl", export="slices", look_ahead=True)
    assert (tmp_path / "a_slices.csv").read_text() == (exam.images / "a_slices.csv").read_text()


def test_slice_with_signal_loss_is_reacquired_and_not_exported(exam):
    (row,) = [row for row in exam.rows if row["cause"] == "signal_loss"]
    assert (row["serial"], row["nesvor_file"]) == (str(DARK_SLICE_SERIAL), "")
    attempts = [other for other in exam.rows if all(other[key] == row[key] for key in ("stack_serial", "number"))]
    assert attempts[-1]["nesvor_file"]


def test_exported_slices_resample_at_least_twice_as_close_to_the_truth_as_uncorrected_ones(exam):
    scanner, rows = exam.scanner, [row for row in exam.rows if row["nesvor_file"]]
    lps_from_part = exam.poses[0].head.lps_from_part
    points_mm = sample_brain_points_mm(exam.series.weeks)
    voxel_from_part = np.linalg.solve(scanner.head_poses[0] @ scanner.head_image.lps_from_voxel, lps_from_part)
    true_values = map_coordinates(scanner.head_image.data, transform_points(voxel_from_part, points_mm).T, order=1)
    exported = [read_nifti(exam.images / row["nesvor_file"]) for row in rows]
    uncorrected = []  # the same slices at the same times, from a scanner that never moves them
    for row in rows:
        part_from_slice = read_transform(row, "part_from_slice")
        pixels = scanner.simulate_slice(int(row["index"]), lps_from_part @ part_from_slice).pixels
        uncorrected.append((pixels, part_from_slice @ SLICE_FROM_PIXEL))
    exported_error, uncorrected_error = (
        np.sqrt(np.mean((reconstruct_brain(slices, points_mm) - true_values) ** 2))
        for slices in (exported, uncorrected)
    )
    assert exported_error <= uncorrected_error / 2


def test_niftymic_transforms_give_each_slice_its_nesvor_pose(exam):
    sitk = pytest.importorskip("SimpleITK")
    rows = [row for row in exam.rows if row["nesvor_file"]]
    assert {path.name for path in (exam.images / "a_nesvor").iterdir()} == {f"{n}.nii.gz" for n in range(len(rows))}
    assert len(list(exam.images.glob("a_niftymic/*.nii.gz"))) == 3
    for row in rows:
        pixels, part_from_voxel = read_nifti(exam.images / row["nesvor_file"])
        stack_name, position = row["niftymic_file"].removesuffix(".tfm").split("_slice")
        stack = sitk.ReadImage(exam.images / f"{stack_name}.nii.gz")
        transform = sitk.ReadTransform(exam.images / row["niftymic_file"])
        assert stack.GetSpacing()[2] == pytest.approx(THICKNESS_MM)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(stack)[int(position)].T, pixels[:, :, 0])
        for i, j in (0, 0), (90, 5), (3, 80):
            point_mm = transform.TransformPoint(stack.TransformIndexToPhysicalPoint((i, j, int(position))))
            np.testing.assert_allclose(point_mm, transform_points(part_from_voxel, np.array([i, j, 0])), atol=0.01)


@pytest.mark.parametrize(
    ("b_values", "volume_count", "max_errors"),
    [(["0"], 4, (1.5, 2)), (["1000", "1000", "0"], 4, (1.5, 2)), (["1000", "0"], 2, (3, 5))],
    ids=["fMRI", "diffusion", "diffusion that ends with b=0"],
)
def test_epi_example_follows_the_head(service, monkeypatch, b_values, volume_count, max_errors):
    options = ["--count", str(volume_count), "--timeout-ms", "60000", "--b-values", *b_values]
    options += [word for port in ("volumes", "poses", "pull") for word in (f"--{port}", getattr(service, port))]
    monkeypatch.setattr(sys, "argv", ["fmri.py", *options])
    send_control(Control("reset"), service.control, TIMEOUT_S)
    with redirect_stdout(StringIO()) as output:
        variables = runpy.run_path(str(CLIENTS_DIRECTORY / "examples/fmri.py"), run_name="__main__")
    assert [line.split()[2].rstrip(",") for line in output.getvalue().splitlines()] == ["valid"] * volume_count
    first_pose, *_, last_pose = map(compute_lps_from_head, SimulatedSeries(volume_count, seed=7).poses_mm)
    assert np.all(np.less(compute_pose_distance(variables["now_from_reference"] @ first_pose, last_pose), max_errors))
    assert variables["pose"].usable_minutes > 0
