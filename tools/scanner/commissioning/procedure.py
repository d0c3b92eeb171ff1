"""The operator's instructions, and the collection of the poses that follow each one."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

from ....proto import Pose, Refused, Subscriber
from .feedback_loop import diagnose_unstable_loop

# Centre the phantom, translate it along the device axes +x, +y and +z, and rotate it about them by the right-hand rule.
_INSTRUCTIONS = (
    "Position the centre of the phantom at the isocentre. Start the navigators, with field-of-view feedback enabled.",
    "Viewed from the foot of the table, slide the phantom about 20 mm to the right.",
    "Raise the phantom by about 20 mm.",
    "Slide the phantom about 20 mm out of the bore, towards you.",
    "Tilt the top of the phantom about 15 degrees towards you.",
    "Turn the phantom about 15 degrees anticlockwise, as seen from above.",
    "Tilt the top of the phantom about 15 degrees to the left.",
)
# Poses collected after each instruction, so that the feedback has converged in the last one.
_POSES_PER_STAGE = 4
# Consecutive messages without a pose after which collection fails. The daemon publishes a status every second.
_MAX_MESSAGES_WITHOUT_POSE = 60


def collect_poses(subscriber: Subscriber, prompt_operator: Callable[[str], object]) -> list[list[Pose]]:
    """Return, for each instruction, the poses that `subscriber` received during and after it.

    `prompt_operator` is called with each instruction, and must return when the operator has carried it out. The
    remaining instructions are omitted once the feedback loop is unstable, because nothing can be measured with it.
    """
    stages = []
    for instruction in _INSTRUCTIONS:
        prompt_operator(instruction)
        poses = list(_receive_queued_poses(subscriber))
        poses += [_wait_for_pose(subscriber) for _ in range(_POSES_PER_STAGE)]
        stages.append(poses)
        if diagnose_unstable_loop(list(chain(*stages))):
            break
    return stages


def _receive_queued_poses(subscriber: Subscriber) -> Iterator[Pose]:
    with suppress(TimeoutError):
        while True:
            if isinstance(reply := subscriber.receive(0), Pose):
                yield reply


def _wait_for_pose(subscriber: Subscriber) -> Pose:
    for _ in range(_MAX_MESSAGES_WITHOUT_POSE):
        if isinstance(reply := subscriber.receive(), Pose):
            if not reply.phantom:
                raise Refused("the daemon is not in phantom mode; start it with --phantom")
            return reply
    raise Refused("the daemon has tracked no navigator for a minute; check that the sequence is sending volumes")
