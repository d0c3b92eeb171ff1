"""Decoding and validation of commands and slice plans."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest

from fetaltrack.proto import Control, InvalidMessageError, Plan
from fetaltrack.proto.wire import convert_to_dict, decode_control, encode_message

IDENTITY = np.eye(4).tolist()


def decode_fields(**fields):
    return decode_control(msgpack.packb({"type": "control", "version": 1} | fields))


@pytest.mark.parametrize(
    ("plan", "expected_message"),
    [
        ({"orientation": "oblique"}, "plan.orientation must be one of axial, coronal, follow, sagittal"),
        ({"count": 0}, "count must be from 1 to 512, not 0"),
        ({"count": 2.5}, "plan.count must be an integer"),
        ({"count": True}, "plan.count must be an integer"),
        ({"thickness_mm": "3"}, "plan.thickness_mm must be a finite number"),
        ({"thickness_mm": 2, "gap_mm": -2}, "add up"),
        ({"offset_mm": [0, 0, 1e6]}, "offset_mm"),
        ({"offset_mm": [0, 0, np.nan]}, "plan.offset_mm must be 3 finite numbers"),
        ({"lps_from_stack": IDENTITY}, "follow"),
        ({"orientation": "follow", "lps_from_stack": IDENTITY}, "needs series"),
        ({"orientation": "follow", "series": "s", "lps_from_stack": np.diag([3.0, 3, 3, 1]).tolist()}, "unit columns"),
    ],
)
def test_invalid_plan_is_rejected(plan, expected_message):
    with pytest.raises(InvalidMessageError, match=expected_message):
        decode_fields(command="plan", plan=plan)


@pytest.mark.parametrize("fields", [{"command": "plan"}, {"command": "reset", "plan": {}}, {"command": "follow"}])
def test_command_with_missing_or_extra_argument_is_rejected(fields):
    with pytest.raises(InvalidMessageError, match="is required for the command"):
        decode_fields(**fields)


@pytest.mark.parametrize("command", ["stop", "phantom", "next_slice"])
def test_control_port_rejects_unknown_and_recording_only_commands(command):
    with pytest.raises(InvalidMessageError, match=r"^command must be one of follow, plan, reference, reset, status$"):
        decode_fields(command=command)


def test_null_and_unknown_plan_fields_select_the_defaults():
    control = decode_fields(command="plan", plan={"count": None, "orientation": None, "future_field": 1, 7: 7})
    assert convert_to_dict(control) == convert_to_dict(Control("plan", Plan()))


def test_plan_round_trips_and_is_validated_by_dataclasses_replace():
    plan = Plan("follow", "trunk", 7, offset_mm=np.ones(3), lps_from_stack=np.eye(4), series="s", drawn_on_index=2)
    decoded_plan = decode_control(encode_message(Control("plan", plan))).plan
    assert convert_to_dict(Control("plan", decoded_plan)) == convert_to_dict(Control("plan", plan))
    assert replace(decoded_plan, count=9).count == 9
    with pytest.raises(InvalidMessageError, match="count"):
        replace(decoded_plan, count=0)


def test_each_stack_inherits_the_settings_that_it_does_not_override():
    stacks = [{"orientation": "transverse"}, {"thickness_mm": 4, "tilt_deg": [10, 0, 0], "count": None}]
    control = decode_fields(command="plan", plan={"count": 7, "offset_mm": [0, 1, 0], "stacks": stacks})
    first, second = decode_control(encode_message(control)).plan.stack_plans
    assert (first.orientation, first.count, first.thickness_mm, first.offset_mm[1]) == ("transverse", 7, 3, 1)
    assert (second.orientation, second.count, second.thickness_mm, second.tilt_deg[0]) == ("axial", 7, 4, 10)


@pytest.mark.parametrize(
    ("plan", "expected_message"),
    [
        ({"stacks": [{}, {"count": 0}]}, r"^stacks\[1\]: count must be from 1 to 512, not 0$"),
        ({"stacks": [{"part": "trunk"}]}, r"^stacks\[0\] cannot set part"),
        ({"stacks": [{"stacks": [{}]}]}, r"^stacks\[0\] cannot set stacks"),
        ({"stacks": [{"Jane Doe": 1}]}, r"^stacks\[0\] has a key that is not a setting of a plan$"),
        ({"stacks": [{}] * 65}, "at most 64 entries"),
        ({"stacks": [7]}, r"^plan\.stacks must be a list"),
        ({"name": "../x"}, "^name must be"),
        ({"interleave": 1}, "^interleave must be from 2"),
        ({"cover_brain": True, "part": "trunk"}, "^cover_brain requires part 'head'"),
    ],
)
def test_invalid_exam_settings_are_rejected(plan, expected_message):
    with pytest.raises(InvalidMessageError, match=expected_message):
        decode_fields(command="plan", plan=plan)
