"""Keypoint names, and their row indices in every (16, 3) keypoint array. Left and right refer to the fetus."""

KEYPOINTS = (
    "ankle_l", "ankle_r", "knee_l", "knee_r", "bladder", "elbow_l", "elbow_r", "eye_l", "eye_r",
    "hip_l", "hip_r", "shoulder_l", "shoulder_r", "wrist_l", "wrist_r", "brain",
)  # fmt: skip
(
    ANKLE_L, ANKLE_R, KNEE_L, KNEE_R, BLADDER, ELBOW_L, ELBOW_R, EYE_L, EYE_R,
    HIP_L, HIP_R, SHOULDER_L, SHOULDER_R, WRIST_L, WRIST_R, BRAIN,
) = range(len(KEYPOINTS))  # fmt: skip

# Groups of row indices, as lists so that they can index an array.
EYES = [EYE_L, EYE_R]
HIPS = [HIP_L, HIP_R]
SHOULDERS = [SHOULDER_L, SHOULDER_R]
HEAD = [BRAIN, *EYES]
TRUNK = [*HIPS, *SHOULDERS]

# The joints of each limb from proximal to distal, with the left limb first.
ARMS = ((SHOULDER_L, ELBOW_L, WRIST_L), (SHOULDER_R, ELBOW_R, WRIST_R))
LEGS = ((HIP_L, KNEE_L, ANKLE_L), (HIP_R, KNEE_R, ANKLE_R))
# The (proximal, distal) joints of the eight limb segments.
LIMB_BONES = [limb[start : start + 2] for limb in (*ARMS, *LEGS) for start in range(2)]


def _get_contralateral_name(name: str) -> str:
    stem, suffix = name[:-2], name[-2:]
    return stem + {"_l": "_r", "_r": "_l"}.get(suffix, suffix)


# For each keypoint, the index of its left-right counterpart. A midline keypoint maps to itself.
CONTRALATERAL_INDICES = [KEYPOINTS.index(_get_contralateral_name(name)) for name in KEYPOINTS]
