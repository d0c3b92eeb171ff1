"""An exam under lost replies, retries, a second client, restarts, and changes of plan and reference.

The daemon, its pull handler, the TCP connections and the recorder are real. The model is what the scanner truly did.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from pull_harness import TR_S, PullHarness
from stub_stages import OTHER_FETUS

from fetaltrack.proto import Control, Plan, Pose, Volume
from fetaltrack.proto.pull import STACK_STATES, acknowledge_slice, next_slice
from fetaltrack.proto.transforms import make_affine
from fetaltrack.proto.wire import convert_to_dict
from fetaltrack.tools.io.recording import RecordingFile
from fetaltrack.tracker.service.recorder import Recorder

SLICE_COUNT = 2
SLICE_OFFSETS_MM = -1.5, 1.5
DRAWN_CENTRE_MM = np.array([7.0, 8, 9])
# A larger step between navigators puts the slice more than 3 mm from its position, at the default `slice_delay`.
MAX_ACCEPTED_STEP_MM = 7.5
PLAN_SETTINGS = {"count": SLICE_COUNT, "spare_share": 10.0}
ANATOMICAL_PLAN = Plan(**PLAN_SETTINGS, stacks=({"orientation": "transverse"}, {"orientation": "coronal"}))
ANATOMICAL_NORMALS = np.array([[0.0, 0, 1], [0, 1, 0]])

head_steps_mm = st.sampled_from([0, 0, 0, 2, -2, 12, -12])
# The number of ordinary TRs after an event. Without them, few random runs would advance beyond their first navigator.
repetition_counts = st.sampled_from([2, 1, 3, 0])


class ExamStateMachine(RuleBasedStateMachine):
    """A sequence with or without acknowledgements, which names its series or requests the current one."""

    def __init__(self, create_tracker):
        super().__init__()
        self.create_tracker = create_tracker
        self.directory = TemporaryDirectory()
        self.series, self.index, self.x_mm = "a", -1, 0
        self.start_daemon()

    @initialize(uses_acknowledgements=st.booleans(), knows_name=st.booleans(), repetition_count=repetition_counts)
    def choose_sequence(self, uses_acknowledgements, knows_name, repetition_count):
        self.uses_acknowledgements, self.knows_name = uses_acknowledgements, knows_name
        self.acquire_navigator(0, has_head=True)
        self.run_sequence(2, repetition_count)

    def start_daemon(self):
        self.recorder = Recorder(Path(self.directory.name), {})
        self.harness = PullHarness(self.create_tracker(), self.recorder)
        self.connection = self.harness.connect()
        self.start_fetus()
        self.set_anatomical_plan()

    def stop_daemon(self):
        """Close the daemon, and check that its recording replays to the same prescriptions and stacks."""
        self.harness.close()
        self.recorder.close()
        tracker, replayed = self.create_tracker(), []
        for message in RecordingFile(self.recorder.path):
            if isinstance(message, Volume):
                replayed.append(convert_to_dict(tracker.step(message)))
            elif isinstance(message, Control):
                tracker.apply_control(message)
        live = [convert_to_dict(message) for message in self.harness.published if isinstance(message, Pose)]
        for name in "prescription", "stack":
            assert [pose[name] for pose in replayed] == [pose[name] for pose in live]

    def start_fetus(self):
        self.x_mm_by_index = {}
        """The true position in each volume in which the daemon saw this fetus's head."""
        self.is_reference_requested = False
        self.has_required_acknowledgements = False
        self.start_plan()

    def start_plan(self):
        self.good_slices = set()
        """The (stack index, slice number) of each slice that the scanner acquired in position for this plan."""
        self.last_slice = None

    def check_state(self, state):
        if state == "complete":
            assert self.good_slices == set(np.ndindex(len(self.plan.stack_plans), SLICE_COUNT))

    def request_slice(self, connection, acknowledge):
        """Request the slice of the latest navigator, and check the reply against the truth."""
        reply = next_slice(connection, self.series if self.knows_name else "", self.index, 0, "lps", acknowledge)
        self.check_state(STACK_STATES[reply["stack_state"]])
        if not reply["valid"]:
            return reply
        self.has_required_acknowledgements |= acknowledge
        assert reply["index"] == self.index and self.index in self.x_mm_by_index
        assert self.harness.now - self.navigator_time <= TR_S
        centre_mm, normal = np.array([self.x_mm, 0, 0]), ANATOMICAL_NORMALS[reply["stack_index"]]
        if self.plan.has_drawn_stack:
            assert self.plan.series == self.series and not self.has_plan_expired
            centre_mm = centre_mm + DRAWN_CENTRE_MM - [self.x_mm_by_index[self.plan.drawn_on_index], 0, 0]
        np.testing.assert_allclose(
            reply["next_centre_lps_mm"], centre_mm + SLICE_OFFSETS_MM[reply["next_slice"]] * normal
        )
        return reply

    @rule(step_mm=head_steps_mm, has_head=st.sampled_from([True, True, True, False, OTHER_FETUS]))
    def acquire_navigator(self, step_mm, has_head):
        self.index, self.x_mm = self.index + 1, self.x_mm + step_mm
        self.harness.now += TR_S / 2
        self.navigator_time = self.harness.now
        if self.last_slice and has_head and abs(step_mm) <= MAX_ACCEPTED_STEP_MM:
            self.good_slices.add(self.last_slice)
        self.last_slice = None
        if has_head and self.is_reference_requested:
            self.is_reference_requested = False
            self.start_plan()
            if has_head == OTHER_FETUS:
                self.x_mm_by_index = {}
        if has_head:
            self.x_mm_by_index[self.index] = self.x_mm
        pose = self.harness.send_volume(self.index, self.series, self.x_mm, has_head)
        self.check_state(pose.stack and pose.stack.state)

    @precondition(lambda self: self.last_slice is None)
    @rule(event=st.sampled_from(["none", "none", "retry", "reconnect", "lost acknowledgement", "reject"]))
    def acquire_slice(self, event):
        reply = self.request_slice(self.connection, self.uses_acknowledgements)
        if event == "reconnect":
            self.connection.close()
            self.connection = self.harness.connect()
        if event in ("retry", "reconnect"):
            assert self.request_slice(self.connection, self.uses_acknowledgements)["slice_id"] == reply["slice_id"]
        if reply["valid"] and event == "reject":
            assert acknowledge_slice(self.connection, reply["slice_id"], acquired=False)
        elif reply["valid"]:
            self.last_slice = reply["stack_index"], reply["next_slice"]
            if self.uses_acknowledgements and event != "lost acknowledgement":
                assert acknowledge_slice(self.connection, reply["slice_id"])
        self.stack_state = STACK_STATES[reply["stack_state"]]

    @rule(step_mm=head_steps_mm, repetition_count=st.integers(1, 3))
    def run_sequence(self, step_mm, repetition_count):
        for _ in range(repetition_count):
            self.acquire_navigator(step_mm, has_head=True)
            self.acquire_slice("none")

    @rule(has_timed_out=st.booleans())
    def lose_reply(self, has_timed_out):
        self.harness.lose_slice_reply(self.series, self.index, has_timed_out)

    @precondition(lambda self: self.uses_acknowledgements)
    @rule()
    def read_reply_too_late_to_acquire(self):
        self.request_slice(self.connection, acknowledge=True)

    # Without acknowledgements, the daemon cannot tell which of two clients that read a slice is the scanner.
    @precondition(lambda self: self.has_required_acknowledgements or self.last_slice)
    @rule()
    def request_from_second_client(self):
        with self.harness.connect() as connection:
            self.request_slice(connection, acknowledge=False)

    @rule()
    def pass_deadline(self):
        self.harness.now += 1.5 * TR_S

    @rule()
    def set_anatomical_plan(self):
        self.set_plan(ANATOMICAL_PLAN)

    @rule(age_volumes=st.integers(0, 3), repetition_count=repetition_counts)
    def set_drawn_plan(self, age_volumes, repetition_count):
        drawn_settings = {"series": self.series, "drawn_on_index": max(self.index - age_volumes, 0)}
        lps_from_stack = make_affine(np.eye(3), DRAWN_CENTRE_MM)
        self.set_plan(Plan("follow", lps_from_stack=lps_from_stack, **drawn_settings, **PLAN_SETTINGS))
        self.run_sequence(2, repetition_count)

    def set_plan(self, plan):
        self.plan, self.has_plan_expired = plan, False
        self.harness.set_plan(plan)
        self.start_plan()

    @rule(has_head=st.sampled_from([OTHER_FETUS, True, False]), repetition_count=repetition_counts)
    def request_reference(self, has_head, repetition_count):
        self.harness.daemon.handle_command(Control("reference"))
        self.is_reference_requested = True
        self.acquire_navigator(2, has_head)
        self.run_sequence(0, repetition_count)

    @rule(is_renamed=st.booleans(), repetition_count=repetition_counts)
    def start_next_run(self, is_renamed, repetition_count):
        if self.index == 0:  # within the deadline, a request cannot be told from a retry in a run of one volume
            self.pass_deadline()
        self.series += "a" * is_renamed
        self.index, self.has_plan_expired = 0, True
        self.start_fetus()
        early_reply = self.request_slice(self.connection, self.uses_acknowledgements)
        assert early_reply["accepted_slices"] == 0 and np.isnan(early_reply["lps"]["centre_mm"]).all()
        self.index = -1
        self.acquire_navigator(20, has_head=True)
        self.run_sequence(0, repetition_count)

    @precondition(lambda self: self.index > 0)  # a first volume with index 1 would be an index mismatch
    @rule()
    def restart_daemon(self):
        self.stop_daemon()
        self.start_daemon()
        self.acquire_navigator(0, has_head=True)

    def teardown(self):
        """Check that a sequence that works from now on completes the plan, so that refusing everything fails."""
        with self.directory:
            try:
                if self.index >= 0 and not self.plan.has_drawn_stack:
                    self.run_sequence(0, 12)
                    assert self.stack_state == "complete"
            finally:
                self.stop_daemon()


@pytest.fixture(autouse=True)
def shorten_reset_timeout(monkeypatch):
    """On loopback, a TCP reset arrives before `close` returns, so the daemon need not wait for it."""
    monkeypatch.setattr("fetaltrack.tracker.service.pull_handler._RESET_TIMEOUT_S", 0)


def test_no_stack_is_falsely_complete_and_no_valid_slice_is_misplaced(create_tracker):
    test_settings = settings(max_examples=40, stateful_step_count=15)
    run_state_machine_as_test(lambda: ExamStateMachine(create_tracker), settings=test_settings)
