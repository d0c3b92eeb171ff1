"""Fuzz tests of fetaltrack's own parsers, on valid input with a few bytes changed or the end truncated."""

import json
from contextlib import closing, suppress
from dataclasses import replace
from io import BytesIO
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetaltrack.proto import Control, Plan, Refused, Volume
from fetaltrack.proto.wire import convert_to_dict, decode_control, encode_message
from fetaltrack.tools.body_model.fitting.observations import Observation, read_observations
from fetaltrack.tools.io.poses import read_poses
from fetaltrack.tools.io.recording import RecordingFile
from fetaltrack.tools.io.vsend import HEADER_DTYPE, read_vsend_images
from fetaltrack.tracker.poses import build_body_pose
from fetaltrack.tracker.service.recorder import Recorder

VOLUME = Volume("a", 0, np.ones((2, 2, 2), np.int16), np.diag([3.0, 3, 3, 1]), tr_s=2.0)
POSE = build_body_pose(
    "a", 0, np.random.default_rng(0).normal(0, 40, (16, 3)).round(), np.ones(16), None, "unclear", "unclear"
)
CONTROL = Control("plan", Plan("follow", lps_from_stack=np.eye(4), offset_mm=np.ones(3), series="a"))


def encode_vsend_record():
    header = np.zeros((), HEADER_DTYPE)
    fields = "magic", "version", "data_type", "little_endian", "shape", "ras_from_voxel", "tr_ms"
    for name, value in zip(fields, (b"ERTI", 4, b"int16_t", True, 2, VOLUME.lps_from_voxel, 2000), strict=True):
        header[name] = value
    return header.tobytes() + VOLUME.data.tobytes()


def encode_recording(fuzz_directory):
    with closing(Recorder(fuzz_directory, {})) as recorder:
        for message in CONTROL, VOLUME, POSE:
            recorder.record_message(message)
    return recorder.path.read_bytes()


@pytest.fixture(scope="module")
def fuzz_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def parsers(fuzz_directory):
    """Return a (valid input bytes, function that parses a file) pair for each format."""
    return {
        "vsend": (encode_vsend_record(), lambda path: list(read_vsend_images(BytesIO(path.read_bytes())))),
        "control": (encode_message(CONTROL), lambda path: decode_control(path.read_bytes())),
        "recording": (encode_recording(fuzz_directory), lambda path: list(RecordingFile(path))),
        "poses": (
            json.dumps(convert_to_dict(POSE)).encode(),
            lambda path: [Observation.from_pose(pose) for pose in read_poses(path)],
        ),
    }


@pytest.mark.parametrize("name", ["vsend", "control", "recording", "poses"])
@settings(max_examples=400)
@given(st.integers(0))
def test_corrupt_input_is_parsed_or_raises_expected_error(parsers, fuzz_directory, name, seed):
    (valid_bytes, parse), random = parsers[name], Random(seed)
    (path := fuzz_directory / "input").write_bytes(valid_bytes)
    assert parse(path)
    corrupt_bytes = bytearray(valid_bytes)
    for _ in range(random.randint(1, 3)):
        corrupt_bytes[random.randrange(len(valid_bytes))] = random.choice(
            [random.randrange(256), random.choice(valid_bytes)]
        )
    path.write_bytes(corrupt_bytes[: random.choice([None, None, random.randrange(len(valid_bytes))])])
    with suppress(Refused, EOFError):
        parse(path)


def test_poses_with_sorted_keys_and_byte_order_mark_are_read_correctly(tmp_path):
    pose = replace(POSE, confidence=dict(zip(POSE.confidence, np.linspace(0.3, 1, 16), strict=True)))
    (tmp_path / "a.jsonl").write_text(json.dumps(convert_to_dict(pose), sort_keys=True) + "\r\n\r\n", "utf-8-sig")
    np.testing.assert_array_equal(read_observations(tmp_path / "a.jsonl")[0].confidence, np.linspace(0.3, 1, 16))
