"""Head and body stages that read the position of the fetus from the voxels, for tests that need no network."""

import numpy as np

from fetaltrack.proto import HeadMotion, Part, Volume
from fetaltrack.proto.transforms import make_affine
from fetaltrack.tracker.body_tracker import BodyEstimate, BodyResult
from fetaltrack.tracker.head.result import HeadResult

OTHER_FETUS = 2
"""As `has_head`: a head that does not register to the previous reference."""


def make_volume(index, series="s", x_mm=0, has_head=True, **fields):
    """Return a volume whose two voxels encode the position of the fetus and whether its head is visible."""
    return Volume(series, index, np.array([[[x_mm, has_head]]], np.int16), np.diag([3.0, 3, 3, 1]), **fields)


class StubHeadTracker:
    """Reports the head at the position that `make_volume` encodes."""

    def __init__(self, *_):
        self._reference_index = None
        self._has_head_been_valid = False

    @property
    def has_target(self):
        return self._has_head_been_valid

    def request_new_reference(self):
        self._reference_index = None

    def update_head(self, frame):
        x_mm, has_head = frame.volume.data.ravel()
        if not has_head:
            return HeadResult.from_cause("not_found")
        old_from_new = None
        if self._reference_index is None:
            self._reference_index, old_from_new = frame.volume.index, np.eye(4)
        head = Part(True, make_affine(np.eye(3), np.array([x_mm, 0.0, 0])))
        is_registered = self._has_head_been_valid and bool(has_head != OTHER_FETUS)
        self._has_head_been_valid = True
        return HeadResult(head, HeadMotion(self._reference_index, is_registered), old_from_new=old_from_new)

    def update_estimates(self, frame, head):
        pass


class StubBodyTracker:
    """Reports the (16, 3) `keypoints_mm`, translated to the position that `make_volume` encodes."""

    prior = None

    def __init__(self, keypoints_mm):
        self._keypoints_mm = keypoints_mm

    def reset_shape(self, gestational_weeks):
        pass

    def update_body(self, frame, head):
        keypoints_mm = self._keypoints_mm + [frame.volume.data.flat[0], 0, 0]
        return BodyResult(None, BodyEstimate(keypoints_mm, np.ones(len(keypoints_mm)), None), None)
