"""The monitor's header, which shows whether the sequence is receiving usable slice prescriptions."""

from dataclasses import dataclass, replace
from math import inf

from ...proto import Error, Pose, Status
from ...proto.series import is_same_series
from ...proto.stack import StackOutcome
from ...proto.wire import Reply
from .header import Header, StatusItem, build_outcome_item, list_motion_items, list_stack_items

_DAEMON_TIMEOUT_S = 3.0  # without any message for this long, the daemon is offline
_IDLE_TIMEOUT_DEADLINES = 2.5  # without a pose for this many deadlines, the scanner is idle
_MIN_IDLE_TIMEOUT_S = 2.0
_DEFAULT_DEADLINE_S = 3.0  # used if neither the daemon's deadline nor the TR is known
_REFUSAL_DISPLAY_DURATION_S = 15.0  # after this time, a refusal is only the reason next to "scanner idle"
# In normal operation the next prescription arrives just as the previous one expires, and the sequence waits for it.
_EXPIRY_GRACE_PERIOD_S = 0.5
_PRESCRIPTION_STATE_LABELS = {
    "held": "slices held",
    "late": "slices late",
    "expired": "slices expired",
    "none": "no slices",
}
_NON_VOLUME_ERROR_CODES = "recording_stopped", "unpaired_slice", "no_head_nearby"
_ACCESS_DENIED_DETAIL = (
    "the daemon rejected the connection; start the monitor with --keys and an authorized key directory if the daemon"
    " uses --keys, and without --keys otherwise"
)


@dataclass
class DaemonState:
    """What a daemon's messages say about the present. Times are on the monitor's monotonic clock."""

    pose: Pose | None = None
    """The latest pose of the current series, with the stack and the heads of any later status message."""
    status: Status | None = None
    refusal: Error | None = None
    """The latest refusal of a volume since the latest pose."""
    has_invalid_volume: bool = False
    """Whether a volume has been refused since the latest pose for a reason other than its order."""
    is_prescription_withdrawn: bool = False
    """Whether a control command has invalidated the prescription of the latest pose."""
    ended_stacks: tuple[StackOutcome, ...] = ()
    """The stacks of the current plan that precede the current stack."""
    message_time_s: float = -inf
    pose_time_s: float = -inf
    refusal_time_s: float = -inf
    handshake_failure_time_s: float = -inf

    @property
    def deadline_s(self) -> float:
        """The deadline of the latest pose in seconds, or the best available substitute."""
        pose_deadline_s, tr_s = (self.pose.deadline_s, self.pose.tr_s) if self.pose else (None, None)
        return pose_deadline_s or (self.status.deadline_s if self.status else None) or tr_s or _DEFAULT_DEADLINE_S

    def handle_reply(self, reply: Reply, now_s: float) -> None:
        """Store the message `reply`, which was received at `now_s`."""
        self.message_time_s = now_s
        if isinstance(reply, Pose):
            self._handle_pose(reply, now_s)
        elif isinstance(reply, Status):
            self._handle_status(reply)
        elif reply.code not in _NON_VOLUME_ERROR_CODES:
            self.refusal = reply
            self.refusal_time_s = now_s
            self.has_invalid_volume |= reply.code != "out_of_order"

    def is_online(self, now_s: float) -> bool:
        """Return whether a message has arrived recently at the time `now_s`."""
        return now_s - self.message_time_s <= _DAEMON_TIMEOUT_S

    def is_pose_expired(self, now_s: float) -> bool:
        """Return whether the deadline of the latest pose has passed at the time `now_s`, or there is no pose."""
        return self.pose is None or now_s - self.pose_time_s > self.deadline_s + _EXPIRY_GRACE_PERIOD_S

    def is_input_refused(self, now_s: float) -> bool:
        """Return whether the scanner's current volumes, which may show another patient, are refused at `now_s`.

        A volume that is out of order is a stray one as long as the current series still delivers poses in time.
        """
        return self.refusal is not None and (self.has_invalid_volume or self.is_pose_expired(now_s))

    def _handle_pose(self, pose: Pose, now_s: float) -> None:
        if not (self.pose and is_same_series(pose, self.pose)):
            self.ended_stacks = ()
        self.pose = pose
        self.pose_time_s = now_s
        self.refusal = None
        self.has_invalid_volume = False
        self.is_prescription_withdrawn = False

    def _handle_status(self, status: Status) -> None:
        self.status = status
        self.is_prescription_withdrawn = status.slices == "none"
        self.ended_stacks = _list_earlier_stacks(status)
        if self.pose and status.following:
            current_fields = {name: getattr(status, name) for name in ("stack", "heads_mm", "head_selected")}
            self.pose = replace(self.pose, **current_fields)
        else:
            self.pose = None


def build_header(daemon: DaemonState, now_s: float) -> Header:
    """Return the header for the state of `daemon` at the time `now_s`. An offline daemon has no status items."""
    if not daemon.is_online(now_s):
        if now_s - daemon.handshake_failure_time_s <= _DAEMON_TIMEOUT_S:
            return Header("access denied", "error", _ACCESS_DENIED_DETAIL)
        return Header("daemon offline", "error", "no message from fetaltrack serve")
    header = _build_headline(daemon, now_s)
    if daemon.status:
        header = header.add_items(*_list_daemon_items(daemon.status))
    if daemon.pose and not daemon.is_input_refused(now_s):
        ended_items = map(build_outcome_item, daemon.ended_stacks)
        header = header.add_items(*list_motion_items(daemon.pose), *ended_items, *list_stack_items(daemon.pose.stack))
    is_phantom = (daemon.status and daemon.status.phantom) or (daemon.pose and daemon.pose.phantom)
    return header.mark_as_phantom() if is_phantom else header


def _build_headline(daemon: DaemonState, now_s: float) -> Header:
    """Return the header of the online `daemon` at the time `now_s`, without its status items."""
    pose = daemon.pose
    if daemon.refusal and daemon.is_input_refused(now_s):
        if now_s - daemon.refusal_time_s < _REFUSAL_DISPLAY_DURATION_S:
            return Header("volume refused", "error", daemon.refusal.reason)
        return Header("scanner idle", "idle", f"the last volume was refused: {daemon.refusal.reason}")
    if pose is None:
        return Header("scanner idle", "idle", "the daemon is waiting for a volume")

    # A plan that has ended needs no further prescription, so its result does not expire.
    if pose.stack and pose.stack.state == "complete":
        return Header("plan complete", "ok", "every slice has been accepted")
    if pose.stack and pose.stack.state == "spent":
        return Header("plan incomplete", "error", "a stack reached its reacquisition limit")

    prescription = pose.prescription
    pose_age_s = now_s - daemon.pose_time_s
    if pose_age_s > max(_IDLE_TIMEOUT_DEADLINES * daemon.deadline_s, _MIN_IDLE_TIMEOUT_S):
        last_fault = f"; in the last one, {prescription.reason}" if prescription.reason else ""
        return Header("scanner idle", "idle", f"no volume for {pose_age_s:.0f} s{last_fault}")
    if pose.heads_mm is not None and not pose.head_selected:
        return Header("choose a twin", "error", "there are no slices until you run one of the commands below")
    if daemon.is_prescription_withdrawn and (prescription.state != "none" or prescription.cause == "two_heads"):
        detail = "a control command withdrew the prescription until the next volume"
        return Header(_PRESCRIPTION_STATE_LABELS["none"], "error", detail)
    if not prescription.valid:
        return Header(_PRESCRIPTION_STATE_LABELS[prescription.state], "error", prescription.reason)
    if daemon.is_pose_expired(now_s):
        detail = f"no volume has been tracked for over {daemon.deadline_s:g} s"
        return Header(_PRESCRIPTION_STATE_LABELS["expired"], "error", detail)
    return Header("slices usable", "ok")


def _list_daemon_items(status: Status) -> list[StatusItem]:
    """Return the items for the plan, the recording and the fault counters in `status`."""
    items = [StatusItem(status.plan)] if status.plan else []
    if status.recording != "off":
        items.append(StatusItem(f"recording {status.recording}", is_alarm=status.recording == "failed"))
    for label, count in ("skipped", status.skipped), ("refused", status.refused):
        if count:
            items.append(StatusItem(f"{count} {label} since the daemon started", is_alarm=True))
    return items


def _list_earlier_stacks(status: Status) -> tuple[StackOutcome, ...]:
    """Return the latest outcome of each stack of the current plan that precedes the current stack in `status`."""
    if status.stack is None:
        return ()
    # The list also has the stacks of earlier plans and patients, and a stack recurs if its outcome changes.
    has_ended = status.stack.state in ("complete", "spent")
    latest_by_serial: dict[int, StackOutcome] = {}
    for outcome in reversed(status.stack_outcomes):
        if len(latest_by_serial) < status.stack.stack_index + has_ended:
            latest_by_serial.setdefault(outcome.stack_serial, outcome)
    return tuple(latest_by_serial[serial] for serial in sorted(latest_by_serial))[: status.stack.stack_index]
