"""Slice requests, acknowledgements, anatomical images and series matching, through the real pull handler."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from pull_harness import TR_S, PullHarness

from fetaltrack.proto import Control, Error, Plan, Refused, SliceImage, Volume
from fetaltrack.proto.pull import STACK_STATES, STATES, acknowledge_slice, next_slice, pull
from fetaltrack.proto.transforms import make_affine, transform_points
from fetaltrack.tools.io.recording import RecordingFile
from fetaltrack.tracker.service.recorder import Recorder
from fetaltrack.tracker.slices.slice_quality import SliceQuality, SliceQualityScorer


@pytest.fixture
def recorder(tmp_path):
    with closing(Recorder(tmp_path, {})) as recorder:
        yield recorder


@pytest.fixture
def harness(create_tracker, recorder):
    with PullHarness(create_tracker(), recorder) as harness:
        harness.set_plan(Plan(count=2, spare_share=1))
        yield harness


@pytest.fixture
def connection(harness):
    return harness.connect()


@pytest.fixture
def score_black_images_as_signal_loss(monkeypatch):
    def score_slice(self, pixels, head_from_pixel, head_scale):
        return SliceQuality(1.0, None) if pixels.any() else SliceQuality(0.0, "signal_loss")

    monkeypatch.setattr(SliceQualityScorer, "score_slice", score_slice)


def request_slice(connection, index, series="s", acknowledge=False):
    return next_slice(connection, series, index, 0, "lps", acknowledge)


def summarize_reply(reply):
    """Return the slice number of `reply` if it is valid, and otherwise its stack state."""
    return int(reply["next_slice"]) if reply["valid"] else STACK_STATES[reply["stack_state"]]


def run_sequence(harness, connection, indices, series="s", **options):
    """Send each navigator in `indices` and request its slice. Return the summaries of the replies."""
    summaries = []
    for index in indices:
        harness.send_volume(index, series)
        summaries.append(summarize_reply(request_slice(connection, index, series, **options)))
    return summaries


def make_slice_image(index, value=1, **fields):
    return SliceImage("haste", index, np.full((5, 3), value, np.int16), np.array([1.0, 2.0]), **fields)


def test_a_retry_and_a_second_client_get_the_same_slice(harness, connection):
    harness.send_volume(0)
    assert [summarize_reply(request_slice(client, 0)) for client in (connection, connection, harness.connect())] == [
        0
    ] * 3
    assert harness.send_volume(1).stack.acquired == 1


@pytest.mark.parametrize("has_timed_out", [False, True])
def test_a_slice_whose_reply_was_not_read_is_issued_again(harness, connection, has_timed_out):
    harness.send_volume(0)
    harness.lose_slice_reply("s", 0, has_timed_out)
    assert run_sequence(harness, connection, [1, 2, 3]) == [0, 1, "complete"]


def test_a_client_may_connect_for_each_request(harness):
    summaries = []
    for index in range(3):
        with harness.connect() as connection:
            summaries += run_sequence(harness, connection, [index])
    assert summaries == [0, 1, "complete"]


def test_slices_that_are_never_acknowledged_do_not_complete_a_stack(harness, connection):
    assert run_sequence(harness, connection, range(9), acknowledge=True)[-1] == "spent"
    assert harness.daemon.get_status().stack_outcomes[0].accepted == 0


def test_a_late_rejection_reopens_a_complete_stack(harness, connection):
    harness.send_volume(0)
    slice_id = request_slice(connection, 0)["slice_id"]
    assert run_sequence(harness, connection, [1, 2]) == [1, "complete"]
    assert acknowledge_slice(connection, slice_id, acquired=False)
    assert STACK_STATES[pull(connection, "s")["stack_state"]] == "acquire"
    (revised,) = harness.send_volume(3).stack.landed
    assert (revised.serial, revised.accepted, revised.cause) == (0, False, "not_acquired")


def test_an_acknowledgement_from_a_previous_run_is_unknown(harness, connection):
    harness.send_volume(0)
    slice_id = request_slice(connection, 0)["slice_id"]
    run_sequence(harness, connection, [0])
    assert not acknowledge_slice(connection, slice_id)


@pytest.mark.parametrize("series", ["s", ""])
def test_the_next_run_waits_for_its_own_first_navigator(harness, connection, series, wait_until):
    assert run_sequence(harness, connection, range(3))[-1] == "complete"
    for index in 0, 1:
        reply = pull(harness.connect(), series, index)
        assert (STATES[reply["state"]], reply["stack_state"], reply["index"]) == ("timeout", 0, -1)
    with ThreadPoolExecutor() as pool:
        reply_future = pool.submit(next_slice, connection, series, 0, 60_000, "lps")
        wait_until(lambda: harness.store.requested_index == 0)
        harness.send_volume(0, x_mm=30)
        reply = reply_future.result()
    assert (summarize_reply(reply), reply["accepted_slices"], reply["lps"]["centre_mm"][0]) == (0, 0, 30)


def test_an_expired_reply_has_no_stack_state_or_geometry(harness, connection):
    run_sequence(harness, connection, range(3))
    harness.now += 2 * TR_S
    reply = pull(connection, "s")
    assert (STATES[reply["state"]], summarize_reply(reply), reply["accepted_slices"]) == ("expired", "wait", 0)
    assert np.isnan(reply["lps"]["centre_mm"]).all()


def test_a_plain_request_for_a_skipped_volume_gets_the_later_one(harness, connection):
    for index in 0, 1, 3:
        harness.send_volume(index)
    assert pull(connection, "s", 2)["index"] == 3 and not request_slice(connection, 2)["valid"]


@pytest.mark.parametrize("reconnects", [False, True])
def test_a_client_that_counts_from_zero_is_refused_if_the_scanner_counts_from_one(harness, connection, reconnects):
    harness.send_volume(1)
    for index in 0, 1:  # the second request precedes volume 2, which it means
        reply = pull(harness.connect() if reconnects else connection, "s", index)
        assert (reply["valid"], reply["cause"]) == (0, b"index_mismatch")


def test_a_client_and_a_scanner_may_both_count_from_one(harness, connection):
    assert run_sequence(harness, connection, [1, 2, 3]) == [0, 1, "complete"]


def test_a_reset_after_the_first_volume_is_not_an_index_mismatch(harness, connection):
    run_sequence(harness, connection, [0])
    harness.daemon.handle_command(Control("reset"))
    assert run_sequence(harness, connection, [1]) == [0]


def test_an_empty_name_does_not_switch_to_another_series_within_a_run(harness, connection):
    harness.send_volume(0, "1.2.3")
    assert pull(connection, "", 0)["valid"]
    harness.send_volume(2, "another")
    assert pull(connection, "", 2)["cause"] == b"unknown_series"


def test_an_unknown_name_gets_a_cause_and_one_log_line_without_the_name(harness, connection, caplog):
    harness.send_volume(0)
    assert [pull(connection, "Jane Doe", index)["cause"] for index in (0, -1)] == [b"unknown_series"] * 2
    assert caplog.text.count("not receiving the requested series") == 1 and "Jane" not in caplog.text
    assert pull(connection, "s", 0)["valid"]


def test_a_trunk_plan_has_a_reference_index(harness, connection):
    harness.set_plan(Plan(part="trunk"))
    for index in 4, 5:
        harness.send_volume(index)
    assert pull(connection, "s")["reference_index"] == 4


def test_stacks_run_in_turn_and_their_outcomes_are_logged(harness, connection, caplog):
    caplog.set_level("INFO")
    harness.set_plan(Plan(count=2, stacks=({"name": "first"}, {"orientation": "sagittal", "count": 1})))
    assert run_sequence(harness, connection, range(4)) == [0, 1, 0, "complete"]
    status = harness.daemon.get_status()
    assert [(item.name, item.outcome) for item in status.stack_outcomes] == [
        ("first", "complete"),
        ("sagittal", "complete"),
    ]
    assert (status.stack.stack_index, status.stack.stack_count) == (1, 2)
    assert "stack 1 is complete: 1 of 1 slices accepted, from 1 acquired" in caplog.text


@pytest.mark.parametrize("control", [Control("plan", Plan("coronal")), Control("reference")])
def test_the_last_slice_before_a_new_plan_or_reference_is_reported(harness, connection, control):
    run_sequence(harness, connection, [0])
    harness.daemon.handle_command(control)
    progress = harness.send_volume(1).stack
    assert [(item.stack_name, item.accepted) for item in progress.landed] == [("axial", True)]
    assert progress.accepted == 0 and harness.daemon.get_status().stack_outcomes[0].outcome == "abandoned"
    request_slice(connection, 1)
    assert [(item.serial, item.stack_serial) for item in harness.send_volume(2).stack.landed] == [(1, 1)]


@pytest.mark.usefixtures("score_black_images_as_signal_loss")
@pytest.mark.parametrize("image_lag", [0, 1])
def test_a_slice_with_signal_loss_is_reacquired_and_replays(harness, connection, recorder, create_tracker, image_lag):
    summaries = []
    for index in range(7):
        summaries += run_sequence(harness, connection, [index])
        if (imaged_index := index - image_lag) >= 0 and isinstance(summaries[imaged_index], int):
            harness.daemon.handle_slice_image(make_slice_image(index, imaged_index != 1, navigator_index=imaged_index))
    assert [summary for summary in summaries if summary != "wait"][:4] == [0, 1, 1, "complete"]

    recorder.close()
    tracker, causes = create_tracker(), {}
    for item in RecordingFile(recorder.path):
        if isinstance(item, Control):
            tracker.apply_control(item)
        elif isinstance(item, SliceImage):
            tracker.add_slice_image(item)
        elif isinstance(item, Volume) and (progress := tracker.step(item).stack):
            causes |= {acquired.serial: acquired.cause for acquired in progress.landed}
    assert causes == {0: None, 1: "signal_loss", 2: None}


@pytest.mark.usefixtures("score_black_images_as_signal_loss")
def test_an_image_is_paired_by_its_geometry_with_any_in_plane_axes(harness, connection):
    run_sequence(harness, connection, [0, 1])
    lps_from_voxel = make_affine(np.array([[0, -2.0, 0], [1, 0, 0], [0, 0, 3]]), np.array([2, -2, -1.5]))
    harness.daemon.handle_slice_image(make_slice_image(9, lps_from_voxel=lps_from_voxel, navigator_index=1))
    (acquired,) = harness.send_volume(2).stack.landed
    assert (acquired.serial, acquired.image_series, acquired.image_index) == (0, "haste", 9)
    pixels = np.array([[0, 0, 0], [4, 2, 0]])
    positions_mm = transform_points(acquired.lps_from_slice @ acquired.slice_from_voxel, pixels)
    np.testing.assert_allclose(positions_mm, transform_points(lps_from_voxel, pixels), atol=1e-9)


def test_an_unpaired_image_is_an_error_only_in_a_series_with_slices(harness, connection):
    image = make_slice_image(0, navigator_index=7)
    harness.daemon.handle_slice_image(image)
    run_sequence(harness, connection, [0])
    harness.daemon.handle_slice_image(replace(image, index=1))
    errors = [message for message in harness.published if isinstance(message, Error)]
    assert [(error.index, error.code) for error in errors] == [(1, "unpaired_slice")]


def test_a_plan_can_require_images(harness, connection):
    harness.set_plan(Plan(count=1, spare_share=0, confirmation="image"))
    assert run_sequence(harness, connection, range(4)) == [0, "wait", "wait", "spent"]


def test_follow_refuses_a_position_near_no_known_head(harness):
    with pytest.raises(Refused, match="no head has been detected"):
        harness.daemon.handle_command(Control("follow", near_mm=np.zeros(3)))
    harness.send_volume(0, x_mm=10)
    with pytest.raises(Refused, match="use --near 10 0 0") as caught:
        harness.daemon.handle_command(Control("follow", near_mm=np.array([200.0, 0, 0])))
    assert caught.value.code == "no_head_nearby" and harness.send_volume(1).head_motion.reference_index == 0
