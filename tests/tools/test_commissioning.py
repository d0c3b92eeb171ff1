"""Commissioning with a simulated phantom, on virtual scanners that each have one fault."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, count
from subprocess import PIPE
from threading import Event

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from fetaltrack.proto import Control, Subscriber, Volume
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.proto.device import get_device_from_lps_rotation
from fetaltrack.proto.pull import pull
from fetaltrack.proto.transforms import compute_pose_distance, make_affine, transform_points
from fetaltrack.tools.local_daemon import ANY_PORT, LocalDaemon
from fetaltrack.tools.scanner.commissioning.checks import run_checks
from fetaltrack.tools.scanner.commissioning.feedback_loop import diagnose_unstable_loop
from fetaltrack.tools.simulation.exam import make_centred_grid

SHAPE = 44, 44, 36
VOXEL_MM = np.full(3, 6.0)
LPS_FROM_DEVICE = get_device_from_lps_rotation("HFS").T
IDENTITY = np.eye(3)
ORIGIN_MM = np.zeros(3)
# Each row is a translation in mm and a rotation vector in degrees, in device axes.
OPERATOR_MOVEMENTS = np.vstack([np.zeros(6), np.diag([20, 20, 20, 15, 15, 15])])


def render_phantom(lps_from_phantom, lps_from_voxel, seed):
    """Return a noisy image of a cuboid with a cylindrical hole and a bright rod."""
    voxel_indices = np.moveaxis(np.indices(SHAPE), 0, -1)
    x, y, z = transform_points(np.linalg.solve(lps_from_phantom, lps_from_voxel), voxel_indices).T
    signed_distance_mm = np.max([abs(x) - 50, abs(y) - 40, abs(z) - 32, 12 - np.hypot(x - 20, y - 10)], axis=0)
    signal = np.clip(0.5 - signed_distance_mm / 6, 0, 1) * (1 + 0.5 * np.exp(-((x + 25) ** 2 + z**2) / 200))
    return np.abs(signal.T + np.random.default_rng(seed).normal(0, 0.04, SHAPE))


def make_motion(vector):
    """Return the rigid transform of `vector` (6,): a translation in mm and a rotation vector in degrees."""
    return make_affine(Rotation.from_rotvec(vector[3:], degrees=True).as_matrix(), vector[:3])


@dataclass
class PhantomScanner:
    """A scanner with field-of-view feedback, whose optional fields inject faults."""

    series: str
    image_axes: np.ndarray = field(default_factory=IDENTITY.copy)
    """Maps the device coordinates of the phantom to those in the images."""
    feedback_axes: np.ndarray = field(default_factory=IDENTITY.copy)
    """Multiplies the prescribed shift."""
    rotation_axes: np.ndarray = field(default_factory=IDENTITY.copy)
    """Multiplies the prescribed rotation vector."""
    isocentre_mm: np.ndarray = field(default_factory=ORIGIN_MM.copy)
    lag: int = 1
    """The number of volumes from a prescription to its application."""
    accumulates_shift: bool = False
    stale_header_part: tuple | None = None
    """The part of the affine that the headers do not update."""
    first_index: int = 0
    request_offset: int = 0
    """The error of the index in each pull request."""

    def __post_init__(self):
        self.lps_from_phantom = np.eye(4)
        self.pending_motions = [np.zeros(6)] * self.lag
        self.indices = count(self.first_index)

    def move_phantom(self, vector):
        lps_from_device = make_affine(LPS_FROM_DEVICE @ self.image_axes, ORIGIN_MM)
        motion = lps_from_device @ make_motion(vector) @ np.linalg.inv(lps_from_device)
        rotation, centre_mm = self.lps_from_phantom[:3, :3], self.lps_from_phantom[:3, 3]
        self.lps_from_phantom = make_affine(motion[:3, :3] @ rotation, centre_mm + motion[:3, 3])

    def acquire_and_track(self, daemon):
        index = next(self.indices)
        applied_motion = self.pending_motions.pop(0)
        lps_from_view = make_motion((applied_motion.reshape(2, 3) @ LPS_FROM_DEVICE.T).ravel())
        view_from_voxel = make_centred_grid(ORIGIN_MM, SHAPE, VOXEL_MM)
        data = render_phantom(self.lps_from_phantom, lps_from_view @ view_from_voxel, seed=index)
        if self.stale_header_part:
            lps_from_view[self.stale_header_part] = np.eye(4)[self.stale_header_part]
        with socket.create_connection(parse_tcp_address(daemon.addresses["pull"])) as connection:
            reply = pull(connection, self.series, index + self.request_offset)
        device_fields = {"patient_position": "HFS", "isocentre_lps_mm": self.isocentre_mm}
        volume = Volume(self.series, index, data, lps_from_view @ view_from_voxel, tr_s=60, **device_fields)
        pose, _ = daemon.track_volume(volume)
        if self.request_offset and reply["valid"]:
            applied_motion = self.compute_motion(
                reply["device"]["navigator_shift_mm"], reply["device"]["now_from_reference"]
            )
        elif not self.request_offset and pose.prescription.valid:
            device = pose.prescription.device
            shift_mm = device.navigator_shift_mm + self.accumulates_shift * applied_motion[:3]
            applied_motion = self.compute_motion(shift_mm, device.now_from_reference)
        self.pending_motions.append(applied_motion)
        return pose

    def compute_motion(self, shift_mm, now_from_reference):
        rotation_deg = Rotation.from_matrix(now_from_reference[:3, :3]).as_rotvec(degrees=True)
        return np.r_[self.feedback_axes @ shift_mm, self.rotation_axes @ rotation_deg]


@pytest.fixture(scope="module")
def phantom_daemon():
    with LocalDaemon("--phantom", "--pull", ANY_PORT) as daemon:
        yield daemon


@pytest.mark.parametrize(
    ("fault", "expected_failures"),
    [
        ({"image_axes": np.eye(3)[[1, 0, 2]]}, {"image axes": "+x appears as +y"}),
        ({"image_axes": np.diag([1, 1, -1])}, {"image axes": "+z appears as -z"}),
        ({"feedback_axes": np.eye(3)[[0, 2, 1]]}, {"feedback axes": "+y is applied as +z"}),
        ({"feedback_axes": np.diag([-1, 1, 1])}, {"feedback axes": "+x is applied as -x"}),
        ({"feedback_axes": np.zeros((3, 3))}, {"feedback axes": "never moved"}),
        ({"feedback_axes": 0.1 * IDENTITY}, {"feedback axes": "scaled by 0.1"}),
        ({"rotation_axes": -IDENTITY}, {"feedback rotation": "+x is applied as -x"}),
        ({"rotation_axes": np.zeros((3, 3))}, {"feedback rotation": "never rotated"}),
        ({"isocentre_mm": np.array([0, 0, 30.0])}, {"isocentre": "z +30"}),
        ({"lag": 2, "first_index": 1}, {"timing": "1 volume late"}),
        ({"request_offset": -1, "first_index": 1}, {"timing": "add 1 to its index"}),
        ({"request_offset": 1}, {"timing": "subtract 1 from its index"}),
        ({"accumulates_shift": True}, {"feedback loop": "the shift is accumulated"}),
        ({"stale_header_part": np.s_[:, :]}, {"feedback loop": "keep its first position"}),
        ({"stale_header_part": np.s_[:, :], "accumulates_shift": True}, {"feedback loop": "keep its first position"}),
        ({"stale_header_part": np.s_[:3, :3]}, {"feedback loop": "keep its first orientation"}),
    ],
)
def test_each_fault_fails_only_its_own_check(phantom_daemon, request, fault, expected_failures):
    scanner = PhantomScanner(request.node.name, **fault)
    stages = []
    for movement in OPERATOR_MOVEMENTS:
        scanner.move_phantom(movement)
        stages.append([scanner.acquire_and_track(phantom_daemon) for _ in range(3)])
        if diagnose_unstable_loop(list(chain(*stages))):
            break
    failures = {result.name: result.description for result in run_checks(stages) if not result.passed}
    assert failures.keys() == expected_failures.keys(), failures
    for name, expected_text in expected_failures.items():
        assert expected_text in failures[name]


def test_the_command_prompts_for_each_position_and_passes(phantom_daemon):
    scanner = PhantomScanner("prompted")
    stop = Event()

    def scan_until_stopped():
        while not stop.wait(0.05):
            scanner.acquire_and_track(phantom_daemon)

    poses_address = phantom_daemon.addresses["poses"]
    command = [sys.executable, "-m", "fetaltrack.tools.cli", "commission", "--poses", poses_address]
    with ThreadPoolExecutor() as pool, subprocess.Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0) as process:
        scan_future = pool.submit(scan_until_stopped)
        try:
            for movement in OPERATOR_MOVEMENTS:
                prompt = b""
                while b"Enter" not in prompt and process.poll() is None:
                    prompt += process.stdout.read(1)
                scanner.move_phantom(movement)
                process.stdin.write(b"\n")
            output = process.stdout.read().decode()
        finally:
            stop.set()
    scan_future.result()
    assert (output.count(": PASS"), process.returncode) == (7, 0)
    with Subscriber(poses_address) as subscriber:
        assert subscriber.receive(60).phantom


def test_a_phantom_is_tracked_accurately_and_only_in_phantom_mode(tracker):
    lps_from_voxel = make_centred_grid(ORIGIN_MM, SHAPE, VOXEL_MM)
    rng = np.random.default_rng(0)

    def track_phantom(index, lps_from_phantom):
        return tracker.step(Volume("p", index, render_phantom(lps_from_phantom, lps_from_voxel, index), lps_from_voxel))

    assert not track_phantom(0, np.eye(4)).head.valid
    tracker.apply_control(Control("phantom"))
    track_phantom(0, np.eye(4))
    for index in range(1, 12):
        motion = make_affine(Rotation.from_rotvec(rng.normal(0, 6, 3), degrees=True).as_matrix(), rng.normal(0, 10, 3))
        pose = track_phantom(index, motion)
        error_mm, error_deg = compute_pose_distance(pose.prescription.lps.now_from_reference, motion)
        assert pose.phantom and error_mm < 0.5 and error_deg < 0.5
    noise = rng.rayleigh(1, SHAPE)
    assert not tracker.step(Volume("p", 12, noise, lps_from_voxel)).prescription.valid
