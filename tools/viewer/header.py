"""The header that the monitor and the report share: a headline, its reason, and short status items."""

from typing import Literal, NamedTuple

from ...proto import Pose
from ...proto.stack import StackOutcome, StackProgress
from .lateness import get_latency_ms, is_late

_PHANTOM_WARNING = "Any object gives a valid pose. Never scan a patient in this mode."
_STACK_STATE_SUFFIXES = {"complete": ", complete", "spent": ", reacquisition limit reached", "abandoned": ", abandoned"}
_MAX_LISTED_SLICES = 12


class StatusItem(NamedTuple):
    """A short text next to the headline. An alarm is highlighted."""

    text: str
    is_alarm: bool = False


class Header(NamedTuple):
    """The content of the header. dom.js receives it as an array, in this order."""

    state: str
    severity: Literal["ok", "error", "idle", "phantom"]
    """Selects the colour of the header and of the drawn slices."""
    detail: str | None = None
    items: tuple[StatusItem, ...] = ()

    def add_items(self, *items: StatusItem) -> Header:
        """Return a copy with `items` appended."""
        return self._replace(items=(*self.items, *items))

    def mark_as_phantom(self) -> Header:
        """Return a copy whose headline is "phantom mode". The previous headline and its reason become an item."""
        item = StatusItem(": ".join(filter(None, [self.state, self.detail])), is_alarm=self.severity == "error")
        return Header("phantom mode", "phantom", _PHANTOM_WARNING, (item, *self.items))


def build_pose_header(pose: Pose) -> Header:
    """Return the report's header for `pose`. It is green only if nothing is wrong with its head or its prescription."""
    if is_late(pose):
        latency = f", with a latency of {get_latency_ms(pose):.0f} ms" if pose.latency_ms is not None else ""
        header = Header("late", "error", f"{pose.prescription.reason}{latency}")
    elif pose.status != "tracking":
        header = Header(pose.status, "error", pose.head.reason)
    elif pose.prescription.reason:
        header = Header("slices unusable", "error", pose.prescription.reason)
    elif pose.head.valid:
        header = Header("tracking", "ok")
    else:
        header = Header("keypoints only", "idle", "there is no image to confirm this pose")
    header = header.add_items(*list_motion_items(pose), *list_stack_items(pose.stack))
    return header.mark_as_phantom() if pose.phantom else header


def list_motion_items(pose: Pose) -> list[StatusItem]:
    """Return the items for the framewise displacement of `pose`, and for the usable time of its series so far."""
    items = []
    if pose.framewise_displacement_mm is not None:
        suffix = "" if pose.usable else ", censored"
        items.append(StatusItem(f"framewise displacement {pose.framewise_displacement_mm:.1f} mm{suffix}"))
    if pose.usable_minutes is not None:
        items.append(StatusItem(f"{pose.usable_minutes:.2f} usable minutes"))
    return items


def list_stack_items(stack: StackProgress | None) -> list[StatusItem]:
    """Return the items for the progress of the current `stack`, and for its slices that await reacquisition."""
    if stack is None:
        return []
    prefix = f"stack {stack.stack_index + 1} of {stack.stack_count}, {stack.name}: " if stack.stack_count > 1 else ""
    # The `state` describes the whole plan, so an earlier stack may be the one that reached its limit.
    state = "complete" if stack.accepted == stack.planned else stack.state
    items = [_build_count_item(prefix, stack.accepted, stack.planned, state)]
    if stack.to_repeat:
        slice_list = ", ".join(map(str, stack.to_repeat[:_MAX_LISTED_SLICES]))
        ellipsis = ", …" if len(stack.to_repeat) > _MAX_LISTED_SLICES else ""
        label = "not accepted" if state == "spent" else "to reacquire"
        items.append(StatusItem(f"{len(stack.to_repeat)} {label}: {slice_list}{ellipsis}"))
    return items


def build_outcome_item(outcome: StackOutcome) -> StatusItem:
    """Return the item for the `outcome` of a stack that has ended."""
    return _build_count_item(f"{outcome.name}: ", outcome.accepted, outcome.planned, outcome.outcome)


def _build_count_item(prefix: str, accepted_count: int, planned_count: int, state: str) -> StatusItem:
    text = f"{prefix}{accepted_count} of {planned_count} slices accepted{_STACK_STATE_SUFFIXES.get(state, '')}"
    return StatusItem(text, is_alarm=state in ("spent", "abandoned"))
