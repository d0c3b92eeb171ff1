"""Scenes. A scene is the JSON-serializable data that a page needs to draw one volume and its pose."""

from typing import Any

import numpy as np

from ...proto import KEYPOINTS, Pose, Volume
from ...proto.keypoints import BRAIN, HEAD
from ...proto.pose import get_confidence_array, get_keypoint_array
from ...proto.transforms import make_affine
from ...tracker.body.model import BodyModel
from ...tracker.keypoints.confidence import MIN_REPORTING_CONFIDENCE
from .. import colours
from .planes import BONES, Plane, compute_keypoint_planes, compute_orthogonal_planes, compute_sagittal_view
from .surface_mesh import SurfaceMesh
from .voxel_atlas import encode_voxel_atlas

_PLANE_WIDTH_MM = 150
_PLANE_DEPTH_MM = 6  # keypoints within this distance of a plane are drawn on it
_TRUNK_PLANE_WIDTH_MM = 190
_TRUNK_PLANE_DEPTH_MM = 15  # larger, because the four keypoints of a twisted trunk are not coplanar
# The closed outline of a drawn slice, along its readout and phase-encoding directions.
_SLICE_OUTLINE_MM = 65 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])
_SKULL_OFFSETS_MM = 40 * np.r_[np.eye(3), -np.eye(3)]  # from the brain keypoint; the atlas must include these points
_MAX_DRAWN_SLICES = 7
_SIDES_BY_SUFFIX = {"l": ("left", colours.LEFT), "r": ("right", colours.RIGHT)}


class SceneBuilder:
    """Builds the scenes of poses that were fitted with one body model."""

    def __init__(self, body: BodyModel) -> None:
        """Prepare the surface mesh of `body`."""
        self._mesh = SurfaceMesh(body)
        self.shared_data = {
            "keypoints": [_describe_keypoint(index) for index in range(len(KEYPOINTS))],
            "bones": BONES,
            "minConfidence": MIN_REPORTING_CONFIDENCE,
            "segments": self._mesh.segments,
        }
        """The data that all scenes share, which a page contains once."""

    def build_scene(self, pose: Pose, volume: Volume | None, is_downsampled: bool = False) -> dict[str, Any]:
        """Return the scene of `pose`, with the image of `volume` if given, at half resolution if `is_downsampled`."""
        scene: dict[str, Any] = {
            "series": pose.series,
            "index": pose.index,
            "sliceOutlinesMm": _compute_slice_outlines_mm(pose),
        }
        if pose.heads_mm is not None:
            scene["heads"] = _serialize_heads(pose.heads_mm, pose.head_selected, volume)
        lps_from_head = pose.head.lps_from_part
        lps_from_trunk = pose.trunk.lps_from_part
        if lps_from_head is None or lps_from_trunk is None:
            if volume:
                scene["planes"] = _build_full_fov_planes(volume, pose.phantom)
                scene["atlas"] = encode_voxel_atlas(volume, None, is_downsampled)
            return scene

        keypoints_mm = get_keypoint_array(pose)
        head_planes = compute_orthogonal_planes(lps_from_head)
        trunk_planes = compute_orthogonal_planes(lps_from_trunk)
        scene |= {
            "keypointsMm": keypoints_mm.round(1).tolist(),
            "confidence": get_confidence_array(pose).round(3).tolist(),
            "planes": _build_fetal_planes(pose, head_planes, trunk_planes),
            "orthogonalPlanes": {
                "head": [_serialize_plane(plane) for plane in head_planes],
                "trunk": [_serialize_plane(plane) for plane in trunk_planes],
            },
            "sagittalPlane": _serialize_plane(Plane("Sagittal", compute_sagittal_view(pose))),
        }
        if pose.smpl and self._mesh.is_compatible_with(pose):
            scene["mesh"] = self._mesh.encode_pose(pose)
        if volume:
            enclosed_points_mm = np.r_[keypoints_mm, keypoints_mm[BRAIN] + _SKULL_OFFSETS_MM]
            needs_full_fov = pose.heads_mm is not None
            scene["atlas"] = encode_voxel_atlas(volume, None if needs_full_fov else enclosed_points_mm, is_downsampled)
        return scene


def _describe_keypoint(index: int) -> dict[str, Any]:
    """Return the name, side, colour and body part of keypoint `index`."""
    name, _, suffix = KEYPOINTS[index].partition("_")
    midline_colour = colours.HEAD if index == BRAIN else colours.MIDLINE
    side, colour = _SIDES_BY_SUFFIX.get(suffix, ("", midline_colour))
    return {"name": name, "side": side, "colour": colour, "part": "head" if index in HEAD else "trunk"}


def _build_fetal_planes(pose: Pose, head_planes: list[Plane], trunk_planes: list[Plane]) -> list[dict[str, Any]]:
    """Return the 10 planes of the main view in display order: head, eyes, trunk, pelvis and limbs."""
    head = [_serialize_plane(plane._replace(title=f"Head, {plane.title.lower()}")) for plane in head_planes]
    eyes, pelvis, *limbs = map(_serialize_plane, compute_keypoint_planes(pose))
    _, coronal_trunk_plane, _ = trunk_planes
    trunk = _serialize_plane(coronal_trunk_plane._replace(title="Trunk"), _TRUNK_PLANE_WIDTH_MM, _TRUNK_PLANE_DEPTH_MM)
    return [*head, eyes, trunk, pelvis, *limbs]


def _build_full_fov_planes(volume: Volume, is_phantom: bool) -> list[dict[str, Any]]:
    """Return the three LPS planes through the centre of `volume`, for a scene without a fetus.

    If `is_phantom` is true, the prescribed slices are projected on them.
    """
    return [
        _serialize_plane(plane._replace(title=f"Full field of view, {plane.title.lower()}"), _get_fov_mm(volume))
        | {"showsSlices": is_phantom}
        for plane in compute_orthogonal_planes(make_affine(np.eye(3), volume.centre_mm))
    ]


def _serialize_heads(heads_mm: np.ndarray, is_first_followed: bool, volume: Volume | None) -> list[dict[str, Any]]:
    """Return each head at the (heads, 3) LPS `heads_mm`, with one of the mother's planes of `volume` through it.

    The plane's normal is the LPS axis along which the heads are closest, so that they appear at different positions.
    """
    normal_axis = int(np.ptp(heads_mm, axis=0).argmin())
    heads = []
    for index, head_mm in enumerate(heads_mm):
        head = {"positionMm": head_mm.round().astype(int).tolist(), "isFollowed": is_first_followed and index == 0}
        if volume:
            centre_mm = np.where(np.arange(3) == normal_axis, head_mm, volume.centre_mm)
            planes = compute_orthogonal_planes(make_affine(np.eye(3), centre_mm))
            plane = max(planes, key=lambda candidate: abs(candidate.lps_from_plane[normal_axis, 2]))
            head["plane"] = _serialize_plane(
                plane._replace(title=f"Mother, {plane.title.lower()}"), _get_fov_mm(volume)
            )
        heads.append(head)
    return heads


def _get_fov_mm(volume: Volume) -> float:
    """Return the longest side of the field of view of `volume`."""
    return float((volume.voxel_mm * volume.data.shape).max())


def _serialize_plane(
    plane: Plane, width_mm: float = _PLANE_WIDTH_MM, depth_mm: float = _PLANE_DEPTH_MM
) -> dict[str, Any]:
    """Return `plane` in the format that planes.js draws."""
    right, up, normal, centre_mm = plane.lps_from_plane[:3].T.round(4).tolist()
    return {
        "title": plane.title,
        "edgeLabels": plane.edge_labels,
        "right": right,
        "up": up,
        "normal": normal,
        "centreMm": centre_mm,
        "widthMm": width_mm,
        "depthMm": depth_mm,
    }


def _compute_slice_outlines_mm(pose: Pose) -> list[list[list[float]]]:
    """Return the (slices, 5, 3) LPS outlines of evenly spaced prescribed slices, including the first and the last."""
    stack = pose.prescription.lps
    if stack is None or stack.slice_centres_mm is None:
        return []
    centres_mm = stack.slice_centres_mm[np.argsort(stack.slice_centres_mm @ stack.slice)]
    drawn_indices = np.unique(np.linspace(0, len(centres_mm) - 1, _MAX_DRAWN_SLICES).round().astype(int))
    corner_offsets_mm = _SLICE_OUTLINE_MM @ [stack.read, stack.phase]
    return (centres_mm[drawn_indices, None] + corner_offsets_mm).round(1).tolist()
