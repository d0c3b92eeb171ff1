"""The decimated body mesh of the 3D view. It is split into segments, each of which is detected or estimated."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...proto import Pose
from ...proto.keypoints import ARMS, HEAD, LEGS, TRUNK
from ...proto.pose import get_confidence_array
from ...tracker.body.model import BodyModel
from ...tracker.keypoints.confidence import MIN_REPORTING_CONFIDENCE
from .. import colours


class _Segment(NamedTuple):
    smpl_joints: Sequence[int]
    keypoints: Sequence[int]
    """The keypoints that determine the segment's pose."""
    colour: str


_SEGMENTS = (
    _Segment((0, 3, 6, 9, 13, 14), TRUNK, colours.MIDLINE),
    _Segment((12, 15), HEAD, colours.HEAD),
    _Segment((16,), ARMS[0][:2], colours.LEFT),  # upper arm
    _Segment((18, 20, 22), ARMS[0][1:], colours.LEFT),  # forearm and hand
    _Segment((17,), ARMS[1][:2], colours.RIGHT),
    _Segment((19, 21, 23), ARMS[1][1:], colours.RIGHT),
    _Segment((1,), LEGS[0][:2], colours.LEFT),  # thigh
    _Segment((4, 7, 10), LEGS[0][1:], colours.LEFT),  # lower leg and foot
    _Segment((2,), LEGS[1][:2], colours.RIGHT),
    _Segment((5, 8, 11), LEGS[1][1:], colours.RIGHT),
)
_MIN_DETECTED_FRACTION = 0.7  # of a segment's keypoints: three of the trunk's four, and all for the other segments
_CLUSTER_SIZE_M = 0.0065
_ENCODED_UNITS_PER_M = 1e4


class SurfaceMesh:
    """A body model's mesh, decimated by vertex clustering to keep long reports small."""

    def __init__(self, body: BodyModel) -> None:
        """Merge the template vertices of `body` that lie in the same cube of side `_CLUSTER_SIZE_M`."""
        self._body = body
        self._fingerprint = body.fingerprint
        _, cluster_of_vertex, self._cluster_sizes = np.unique(
            body.v_template // _CLUSTER_SIZE_M, return_inverse=True, return_counts=True, axis=0
        )
        self._cluster_of_vertex = cluster_of_vertex.ravel()
        faces = self._cluster_of_vertex[body.f]
        is_nondegenerate = (faces != np.roll(faces, 1, axis=1)).all(1)
        joint_of_face = body.weights[body.f].sum(1).argmax(1)
        self.segments = [
            {
                "faces": faces[is_nondegenerate & np.isin(joint_of_face, segment.smpl_joints)].T.tolist(),
                "colour": segment.colour,
            }
            for segment in _SEGMENTS
        ]
        """The colour of each segment, and its faces as (3, triangles) indices of decimated vertices."""

    def is_compatible_with(self, pose: Pose) -> bool:
        """Return whether `pose` was fitted with this mesh's body model, or does not identify its model."""
        return pose.body_fingerprint in (None, self._fingerprint)

    def encode_pose(self, pose: Pose) -> dict[str, Any]:
        """Return the decimated vertices in `pose`, and whether each segment is detected, for body.js.

        The vertices are a base64 string of little-endian int16 with shape (3, vertices), in LPS units of 0.1 mm.
        """
        assert pose.smpl is not None
        vertices_m = self._body.vertices(pose.smpl)
        cluster_sums_m = np.array([np.bincount(self._cluster_of_vertex, coordinate) for coordinate in vertices_m.T])
        encoded_vertices = (_ENCODED_UNITS_PER_M * cluster_sums_m / self._cluster_sizes).round().astype("<i2")
        is_detected = get_confidence_array(pose) >= MIN_REPORTING_CONFIDENCE
        return {
            "vertices": b64encode(encoded_vertices.tobytes()).decode(),
            "isSegmentDetected": [
                bool(is_detected[list(segment.keypoints)].mean() > _MIN_DETECTED_FRACTION) for segment in _SEGMENTS
            ],
        }
