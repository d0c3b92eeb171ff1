"""Encoding, decoding and validation of volume messages and of the daemon's replies."""

import json
import traceback
import tracemalloc
from copy import deepcopy
from dataclasses import replace

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetaltrack.proto import (
    KEYPOINTS,
    Control,
    Error,
    Geometry,
    HeadMotion,
    InvalidMessageError,
    Part,
    Plan,
    Pose,
    Prescription,
    Refused,
    Smpl,
    Status,
    Volume,
)
from fetaltrack.proto.stack import SliceAcquisition, StackProgress
from fetaltrack.proto.wire import (
    convert_to_dict,
    decode_reply,
    decode_volume,
    encode_message,
    parse_control,
    parse_reply,
    parse_volume,
)
from fetaltrack.tools.io.poses import read_poses

VOLUME_FIELDS = {
    "type": "volume",
    "version": 1,
    "series": "s",
    "index": 3,
    "shape": [2, 3, 4],
    "dtype": "int16",
    "data": np.arange(24, dtype="<i2").tobytes(),
    "lps_from_voxel": [[3, 0, 0, 1], [0, 3, 0, 2], [0, 0, 3, 3], [0, 0, 0, 1]],
}
OPTIONAL_VOLUME_FIELDS = {
    "tr_s": 2,
    "acquired_s": 1.5,
    "gestational_weeks": 30,
    "patient_position": "HFS",
    "isocentre_lps_mm": [0, 0, 0],
    "sender_id": "a",
    "sent_s": 4.0,
    "slice_times_s": [0, 1, 2, 3],
}
# A pose that contains every nested message class.
POSE = Pose(
    "s",
    3,
    "tracking",
    dict.fromkeys(KEYPOINTS, np.ones(3)),
    dict.fromkeys(KEYPOINTS, 0.5),
    head=Part(True, np.eye(4), 1.0, 2.0),
    trunk=Part().invalidate("not_found", "trunk"),
    smpl=Smpl(np.zeros(3), np.zeros(69), np.zeros(3), np.zeros(10)),
    head_motion=HeadMotion(0, True, 0.1, 0.2),
    prescription=Prescription(True, "fresh", lps=Geometry(*np.eye(3), *np.ones((2, 3)), np.ones((2, 3)), np.eye(4))),
    timing_ms={"total": 1.0},
    heads_mm=np.ones((2, 3)),
    stack=StackProgress(4, 0, 1, "wait", (SliceAcquisition(0, 1, 2, np.eye(4), np.eye(4), 4, 1, 0.3, False),), (1,)),
)
STATUS = Status("engine", 4, 3, 1, 0, 0.5, "on", slices="held")
PATIENT_NAME = "Doe_Jane"

ARBITRARY_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda children: st.lists(children, max_size=4) | st.dictionaries(st.text(), children, max_size=2),
    max_leaves=10,
)


def decode_modified_volume(**changes):
    return decode_volume(msgpack.packb(VOLUME_FIELDS | changes))


def make_scaling_matrix(*voxel_mm):
    return np.diag([*voxel_mm, 1.0]).tolist()


def replace_nested_value(fields, path, value):
    """Return a deep copy of the map `fields` with `value` at `path`, which is a sequence of keys and indices."""
    container = modified_fields = deepcopy(fields)
    for key in path[:-1]:
        container = container[key]
    container[path[-1]] = value
    return modified_fields


def list_paths(value):
    """Yield the path of every value nested in `value`. Only the first item of a list is included."""
    children = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, child in children:
        yield (key,)
        yield from ((key, *path) for path in list_paths(child))


def test_first_index_varies_fastest_and_unknown_keys_are_ignored():
    volume = decode_volume(msgpack.packb(VOLUME_FIELDS | {"future_field": {1: [2]}, 7: 7}))
    assert (volume.data[1, 0, 0], volume.data[0, 1, 0], volume.data[0, 0, 1]) == (1, 2, 6)


def test_optional_volume_fields_are_decoded_and_may_be_null():
    fields = convert_to_dict(decode_modified_volume(**OPTIONAL_VOLUME_FIELDS))
    assert fields == VOLUME_FIELDS | OPTIONAL_VOLUME_FIELDS
    assert convert_to_dict(decode_modified_volume(**dict.fromkeys(OPTIONAL_VOLUME_FIELDS))) == VOLUME_FIELDS


@pytest.mark.parametrize("dtype", ["int16", "uint16", "float32", ">i2", "float64", "uint8"])
def test_volume_round_trip(dtype):
    data = np.arange(60).reshape(3, 4, 5).astype(dtype)
    volume = decode_volume(encode_message(Volume("é", 1, data, np.eye(4), 2.5, 9.0, 30.0, "HFDL", np.ones(3))))
    np.testing.assert_array_equal(volume.data, data)
    assert (volume.series, volume.tr_s, volume.gestational_weeks, volume.patient_position) == ("é", 2.5, 30, "HFDL")


def test_decoding_copies_the_voxels_once_into_aligned_memory():
    data = np.zeros((120, 120, 80), np.int16)
    payload = memoryview(encode_message(Volume("s", 0, data, np.eye(4))))
    tracemalloc.start()
    try:
        volume = decode_volume(payload)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * data.nbytes
    assert volume.data.flags.aligned


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"type": "pose"}, "type"),
        ({"version": 2}, "version 2"),
        ({"shape": [2, 3]}, "shape"),
        ({"shape": [2, 3, 4.0]}, "shape"),
        ({"shape": [2, -3, -4]}, "shape"),
        ({"shape": [4000, 4000, 4000]}, "voxel count"),
        ({"dtype": "float64"}, "dtype"),
        ({"data": b"12"}, "2 bytes"),
        ({"data": "text"}, "data must be binary"),
        ({"dtype": "float32", "data": np.full(24, np.nan, "<f4").tobytes()}, "NaN"),
        ({"lps_from_voxel": [1.0] * 16}, "4x4"),
        ({"lps_from_voxel": make_scaling_matrix(3, 3, np.nan)}, "finite"),
        ({"lps_from_voxel": np.transpose(VOLUME_FIELDS["lps_from_voxel"]).tolist()}, "lists of rows"),
        ({"lps_from_voxel": [[3, 3, 0, 0], [0, 0, 0, 0], [0, 0, 3, 0], [0, 0, 0, 1]]}, "singular"),
        ({"lps_from_voxel": make_scaling_matrix(0.003, 0.003, 0.003)}, "voxel size"),
        ({"lps_from_voxel": make_scaling_matrix(3, 3, 11)}, "voxel size"),
        ({"shape": [300, 1, 1], "data": bytes(600)}, "field of view"),
        ({"gestational_weeks": 210}, "gestational_weeks"),
        ({"gestational_weeks": "30"}, "gestational_weeks"),
        ({"tr_s": 0}, "tr_s"),
        ({"tr_s": True}, "tr_s"),
        ({"sent_s": np.inf}, "sent_s must be a finite number"),
        ({"patient_position": "sitting"}, "patient_position"),
        ({"isocentre_lps_mm": [0, 0]}, "isocentre_lps_mm"),
        ({"slice_times_s": [0, 1]}, "slice_times_s must be 4 finite numbers"),
    ],
)
def test_error_names_the_field_and_identifies_the_volume(changes, expected_message):
    error = decode_modified_volume(**changes)
    assert expected_message in error.reason
    assert (error.series, error.index) == ("s", 3)


@pytest.mark.parametrize("missing_key", VOLUME_FIELDS)
def test_error_names_the_missing_field(missing_key):
    fields = {key: value for key, value in VOLUME_FIELDS.items() if key != missing_key}
    assert decode_volume(msgpack.packb(fields)).reason == f"{missing_key} is missing"


@settings(max_examples=400)
@given(st.sampled_from([*VOLUME_FIELDS, *OPTIONAL_VOLUME_FIELDS]), ARBITRARY_VALUES)
def test_arbitrary_field_value_gives_a_volume_or_an_encodable_error(key, value):
    result = decode_modified_volume(**{key: value})
    assert isinstance(result, Volume) or decode_reply(encode_message(result)) == result


@settings(max_examples=300)
@given(st.binary(max_size=40))
def test_arbitrary_bytes_give_an_error(payload):
    assert isinstance(decode_volume(payload), Error)


@pytest.mark.parametrize("message", [POSE, STATUS, Error("reason", "s", 3)], ids=["pose", "status", "error"])
def test_reply_round_trip(message):
    assert convert_to_dict(decode_reply(encode_message(message))) == convert_to_dict(message)


def test_tracker_pose_round_trip(tracker, sample):
    pose = tracker.step(sample[0])
    assert convert_to_dict(decode_reply(encode_message(pose))) == convert_to_dict(pose)


def test_decoded_messages_support_dataclasses_replace():
    pose = decode_reply(encode_message(POSE))
    modified_pose = replace(pose, index=4, head=replace(pose.head, valid=False))
    assert (modified_pose.index, modified_pose.head.valid, pose.head.valid) == (4, False, True)
    assert replace(decode_modified_volume(), tr_s=2.0).tr_s == 2.0


def test_reply_from_a_newer_daemon_may_have_unknown_types_fields_and_causes():
    assert parse_reply({"type": "future_type", "version": 1}) is None
    fields = replace_nested_value(convert_to_dict(POSE), ("trunk", "cause"), "future_cause")
    assert parse_reply(fields | {"future_field": 1}).trunk.cause == "future_cause"


@pytest.mark.parametrize(
    ("path", "value", "expected_message"),
    [
        (("head", "valid"), "false", "head.valid must be true or false"),
        (("head", "valid"), 1, "head.valid must be true or false"),
        (("prescription", "valid"), "false", "prescription.valid must be true or false"),
        (("head", "lps_from_part"), [[1, 0], [0, 1]], "head.lps_from_part must be 4x4 finite numbers"),
        (("status",), "tracked", "status must be one of lost, tracking, uncertain"),
        (("index",), "3", "index must be an integer"),
        (("keypoints", "brain"), [1, 2], "each value in keypoints must be 3 finite numbers"),
        (("keypoints",), {}, "must both contain ankle_l"),
        (("confidence", "brain"), 1.5, "confidence.brain must be from 0 to 1"),
        (("stack", "landed", 0, "accepted"), "no", "stack.landed.accepted must be true or false"),
    ],
)
def test_invalid_saved_pose_is_rejected_with_its_line_and_field(path, value, expected_message, tmp_path):
    valid_fields = convert_to_dict(POSE)
    lines = json.dumps(valid_fields), json.dumps(replace_nested_value(valid_fields, path, value))
    (tmp_path / "poses.jsonl").write_text("\n".join(lines))
    with pytest.raises(Refused, match=f"line 2 .*{expected_message}"):
        list(read_poses(tmp_path / "poses.jsonl"))


@pytest.mark.parametrize(
    ("parse_message", "fields"),
    [
        (parse_volume, VOLUME_FIELDS | OPTIONAL_VOLUME_FIELDS),
        (parse_control, convert_to_dict(Control("plan", Plan(offset_mm=np.ones(3))))),
        (parse_reply, convert_to_dict(POSE)),
        (parse_reply, convert_to_dict(STATUS)),
    ],
    ids=["volume", "control", "pose", "status"],
)
def test_errors_never_quote_the_senders_text(parse_message, fields):
    values = PATIENT_NAME, f"x - at `$.{PATIENT_NAME}`", [PATIENT_NAME], {PATIENT_NAME: PATIENT_NAME}
    error_count = 0
    for path in list_paths(fields):
        for value in values:
            try:
                parse_message(replace_nested_value(fields, path, value))
            except InvalidMessageError as error:
                error_count += 1
                assert PATIENT_NAME not in "".join(traceback.format_exception(error, limit=0))
    assert error_count > len(fields)
