"""The rules for deadlines, volume order and the reference, under random sequences of volumes, commands and stalls.

The state machine drives the real `Daemon`, `Tracker`, `Planner`, `PrescriptionStore` and `Recorder`. Only the head and
body stages are stubs, which read the position of the fetus from the voxels.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from stub_stages import make_volume

from fetaltrack.proto import Control, Error, Plan, Pose, Refused, Volume
from fetaltrack.proto.series import SeriesSequencer
from fetaltrack.proto.wire import convert_to_dict
from fetaltrack.tools.io.recording import RecordingFile
from fetaltrack.tracker.service.daemon import Daemon
from fetaltrack.tracker.service.prescription_store import PrescriptionStore
from fetaltrack.tracker.service.recorder import Recorder
from fetaltrack.tracker.service.timing import ArrivalTimeEstimator, SeriesTimer

TR_S = 2.0
PAUSE_TIMEOUT_S = 10
SERIES_TIMEOUT_S = 120


class Measurement(NamedTuple):
    """The latest valid pose of a part, with its shift along x from the reference."""

    shift_mm: int
    arrived_at: float
    volume_index: int


class DaemonStateMachine(RuleBasedStateMachine):
    """Compares the daemon with a model of what a sequence expects: each part's reference and latest measurement."""

    def __init__(self, create_tracker):
        super().__init__()
        self.create_tracker = create_tracker
        self.directory = TemporaryDirectory()
        self.now = 0.0
        self.series = "a"
        self.index = -1
        self.start_daemon()

    def start_daemon(self):
        self.store = PrescriptionStore()
        self.published = []
        self.recorder = Recorder(Path(self.directory.name), {})
        tracker = self.create_tracker()
        self.daemon = Daemon(tracker, self.store, self.published.append, self.recorder, None, lambda: self.now)
        self.planned_part = "head"
        self.reset_model()

    def reset_model(self):
        self.reference_x_mm = {}
        self.latest_measurements = {}
        self.pending_volume = None
        self.stored_index = None
        self.last_arrival_time = None

    def teardown(self):
        with self.directory:
            self.check_replay()

    def check_replay(self):
        """Close the recording, and check that a new tracker reproduces the published geometry from it."""
        self.recorder.close()
        tracker = self.create_tracker()
        replayed = []
        for message in RecordingFile(self.recorder.path):
            if isinstance(message, Volume):
                replayed.append(tracker.step(message))
            elif isinstance(message, Control):
                tracker.apply_control(message)
        live = [message for message in self.published if isinstance(message, Pose)]
        assert [convert_to_dict(pose.prescription)["lps"] for pose in replayed] == [
            convert_to_dict(pose.prescription)["lps"] for pose in live
        ]

    def model_idle_timeout(self):
        if self.last_arrival_time is not None and self.now - self.last_arrival_time > SERIES_TIMEOUT_S:
            self.reset_model()

    def model_step(self):
        volume, self.pending_volume = self.pending_volume, None
        if volume is None:
            self.model_idle_timeout()
            return
        x_mm, has_head = volume.data.ravel()
        for part in ("trunk", "head") if has_head else ("trunk",):
            shift_mm = x_mm - self.reference_x_mm.setdefault(part, x_mm)
            self.latest_measurements[part] = Measurement(shift_mm, self.last_arrival_time, volume.index)
        self.stored_index = volume.index

    def send_volume(self, x_mm, has_head):
        self.model_idle_timeout()
        self.pending_volume = make_volume(self.index, self.series, x_mm, has_head, tr_s=TR_S)
        self.last_arrival_time = self.now
        self.daemon.handle_volume(self.pending_volume, self.now)

    @rule(index_step=st.sampled_from([1, 1, 3]), x_mm=st.integers(0, 40), has_head=st.sampled_from([True, True, False]))
    def send_next_volume(self, index_step, x_mm, has_head):
        self.index += index_step
        self.send_volume(x_mm, has_head)

    @rule(is_renamed=st.booleans(), x_mm=st.integers(0, 40))
    def start_new_series(self, is_renamed, x_mm):
        if is_renamed:
            self.series += "a"
        self.index = 0
        self.reset_model()
        self.send_volume(x_mm, has_head=True)

    def is_series_running(self):
        return self.last_arrival_time is not None and self.now - self.last_arrival_time < PAUSE_TIMEOUT_S

    @precondition(lambda self: self.index > 1 and self.is_series_running())
    @rule(data=st.data())
    def send_duplicate_or_out_of_order_volume(self, data):
        index = data.draw(st.integers(2, self.index))
        self.daemon.handle_volume(make_volume(index, self.series, 99), self.now)
        assert isinstance(self.published[-1], Error) and self.published[-1].index == index

    @rule(duration_s=st.sampled_from([0.5, 1.0, 3.0, 30.0, 300.0]))
    def advance_clock(self, duration_s):
        self.now += duration_s

    @rule()
    def step_daemon(self):
        self.daemon.step()
        self.model_step()

    @rule(command=st.sampled_from(["reset", "reference", "head", "trunk"]))
    def send_command(self, command):
        is_plan = command in ("head", "trunk")
        self.daemon.handle_command(Control("plan", Plan(part=command)) if is_plan else Control(command))
        self.model_step()
        if is_plan:
            self.planned_part, self.stored_index = command, None
        elif command == "reference":
            self.reference_x_mm = {}
        else:
            self.reset_model()

    @rule()
    def restart_daemon(self):
        self.check_replay()
        self.start_daemon()

    @invariant()
    def check_stored_prescription(self):
        stored = self.store.get_latest(self.series)
        expected = self.latest_measurements.get(self.planned_part)
        if self.stored_index is None or expected is None:
            assert stored is None or stored.pose.prescription.lps is None
            return
        prescription = stored.pose.prescription
        assert (prescription.index, stored.measured_at) == (expected.volume_index, expected.arrived_at)
        assert prescription.lps.navigator_shift_mm[0] == expected.shift_mm
        is_fresh = expected.volume_index == self.stored_index and self.now - expected.arrived_at <= TR_S
        assert (stored.get_state(self.now) == "fresh") == is_fresh


@pytest.mark.parametrize("part", ["head", "trunk"])
def test_the_reference_command_moves_the_origin_of_the_navigator_shift(create_tracker, part):
    machine = DaemonStateMachine(create_tracker)
    machine.send_command(part)
    shifts_mm = []
    for x_mm in 0, 10, 20, 25:
        if x_mm == 20:
            machine.send_command("reference")
        machine.send_next_volume(1, x_mm, has_head=True)
        machine.step_daemon()
        shifts_mm.append(machine.store.get_latest(machine.series).pose.prescription.lps.navigator_shift_mm[0])
    machine.teardown()
    assert shifts_mm == [0, 10, 0, 5]


def test_the_daemon_agrees_with_the_model_and_its_recordings_replay(create_tracker):
    test_settings = settings(max_examples=150, stateful_step_count=30)
    run_state_machine_as_test(lambda: DaemonStateMachine(create_tracker), settings=test_settings)


def classify_volumes(codes):
    """Yield "S" (new series), "." (same series) or "x" (dropped) for each code: series, index, optional sender."""
    sequencer = SeriesSequencer()
    for series, index, *sender_id in codes:
        volume = make_volume(int(index), series, sender_id="".join(sender_id) or None)
        try:
            yield "S" if sequencer.accept_volume(volume) else "."
        except Refused:
            yield "x"


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ("a0 a1 a2 a3 a3 a4", "S...x."),
        ("a0 a1 a2 a4 a3 a5", "S...x."),
        ("a0 a1 a2 a0 a1", "S..S."),
        ("a1 a2 a3 a1 a2", "S..S."),
        ("a0 a1 a1 a2", "S.x."),
        ("a7 a7 a8", "Sx."),
        ("a0 b0 a1 b1 a2 b2 a0 a1", "SSx.x.S."),
        ("a0p a0q a1p a1q a2p", "SSx.x"),
        ("a0p a1q a2r", "S.."),
        ("a0p a5p a1q a2q", "S.S."),
    ],
)
def test_volumes_are_classified_by_series_index_and_sender(codes, expected):
    assert "".join(classify_volumes(codes.split())) == expected


def test_a_lower_index_after_a_pause_starts_a_series():
    sequencer = SeriesSequencer()
    sequencer.accept_volume(make_volume(50))
    sequencer.mark_paused()
    assert sequencer.accept_volume(make_volume(40))


@pytest.mark.parametrize(
    ("override_s", "tr_s", "arrival_times", "expected_deadline_s"),
    [
        (7, 2, [0, 3], 7),
        (None, 2, [0, 3], 2),
        (None, None, [0, 3, 6, 40], 3),
        (None, None, [0], 10),
        (None, None, [0, 0.01], 1),
    ],
)
def test_the_deadline_is_the_override_the_tr_or_the_measured_interval(
    override_s, tr_s, arrival_times, expected_deadline_s
):
    timer = SeriesTimer(override_s)
    for index, arrived_at in enumerate(arrival_times):
        timer.record_arrival(make_volume(index, tr_s=tr_s), arrived_at)
    assert timer.deadline_s == expected_deadline_s


def test_a_delayed_volume_is_timestamped_by_the_sender_clock():
    estimator = ArrivalTimeEstimator(100.0)
    volume = make_volume(0, sender_id="p", sent_s=7.0)
    assert estimator.estimate_arrival_time(volume, 100.01) == 100.01
    estimator.record_empty_queue(106.0)
    assert estimator.estimate_arrival_time(replace(volume, sent_s=8.0), 106.0) == pytest.approx(101.01, abs=0.001)


def test_a_volume_received_just_after_a_stall_is_timestamped_before_the_stall():
    estimator = ArrivalTimeEstimator(100.0)
    estimator.record_stall(ended_at=105.0)
    estimator.record_empty_queue(105.1)
    assert estimator.estimate_arrival_time(make_volume(0), 105.1) == 100
    estimator.record_empty_queue(106.0)
    assert estimator.estimate_arrival_time(make_volume(1), 106.0) == 106


@pytest.mark.parametrize(("index", "sent_s"), [(6, 0.0), (0, 8.0)])
def test_a_restarted_sender_clock_without_an_identifier_is_calibrated_again(index, sent_s):
    estimator = ArrivalTimeEstimator(100.0)
    estimator.estimate_arrival_time(make_volume(5, sent_s=7.0), 100.0)
    estimator.record_empty_queue(200.0)
    assert estimator.estimate_arrival_time(make_volume(index, sent_s=sent_s), 200.0) == 200
