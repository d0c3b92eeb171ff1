"""Framewise displacement and the censoring rule, which the live path and the confounds table share."""

from math import atan2, hypot

import numpy as np

from .pose import HeadMotion
from .transforms import add_arc_length_mm

HEAD_RADIUS_MM = 50.0
"""Converts rotations to arc lengths. It is the value of Power et al. 2012 and of fMRIPrep."""
MAX_FRAMEWISE_DISPLACEMENT_MM = 1.5
"""A volume with a larger framewise displacement is not usable."""
MAX_INTRAVOLUME_DISPLACEMENT_MM = 3.0
"""A volume with a larger intra-volume displacement is not usable."""


def compute_framewise_displacement_mm(previous_pose: np.ndarray, pose: np.ndarray) -> float:
    """Return Power's framewise displacement from the (4, 4) head pose `previous_pose` to `pose`.

    It is the sum of the absolute components, in scanner axes, of the brain centre's translation and of the rotation
    vector between the poses, with rotations converted to arc lengths at `HEAD_RADIUS_MM`.
    """
    (_, xy, xz), (yx, _, yz), (zx, zy, _) = (pose[:3, :3] @ previous_pose[:3, :3].T).tolist()
    axis = zy - yz, xz - zx, yx - xy  # SciPy's rotation vector would take half a millisecond of the live path
    angle_rad = atan2(hypot(*axis), float(np.vdot(pose[:3, :3], previous_pose[:3, :3])) - 1)
    summed_rotation_rad = angle_rad * (sum(map(abs, axis)) / hypot(*axis) if any(axis) else 1)
    return sum(map(abs, (pose - previous_pose)[:3, 3].tolist())) + HEAD_RADIUS_MM * summed_rotation_rad


def is_volume_usable(framewise_displacement_mm: float | None, motion: HeadMotion | None) -> bool:
    """Return whether a volume with a valid head is within the limits for `framewise_displacement_mm` and `motion`.

    A quantity that was not measured, such as the displacement of the first volume, does not censor the volume.
    """
    translation_mm, rotation_deg = (motion.within_volume_mm, motion.within_volume_deg) if motion else (None, None)
    intravolume_mm = add_arc_length_mm(translation_mm or 0, rotation_deg or 0, HEAD_RADIUS_MM)
    is_steady = intravolume_mm <= MAX_INTRAVOLUME_DISPLACEMENT_MM
    return bool(is_steady and (framewise_displacement_mm or 0) <= MAX_FRAMEWISE_DISPLACEMENT_MM)
