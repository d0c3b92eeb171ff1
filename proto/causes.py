"""Cause codes, which state why a pose or a prescription is invalid. The codes are stable; their messages may change."""

from typing import TYPE_CHECKING, Literal

Cause = Literal[
    "no_fetus", "not_found", "out_of_view", "too_coarse", "too_fine", "age_out_of_range", "two_heads", "unclear",
    "evidence_disagrees", "not_registered", "moved_within_volume", "no_image", "step_too_large", "other_series",
    "too_late", "other_twin", "other_fetus", "stack_missed", "no_phantom", "no_device_axes", "stale_geometry",
    "unknown_series", "index_mismatch",
]  # fmt: skip

# The type of a message's `cause` field. Decoding accepts any string, because a newer daemon may send new codes.
if TYPE_CHECKING:
    CauseField = Cause
else:
    CauseField = str

_REASON_TEMPLATES: dict[Cause, str] = {
    "no_fetus": "no fetus was found in the volume",
    "no_phantom": "no object was found above the background intensity",
    "no_device_axes": "device coordinates require the volume's patient position and isocentre",
    "not_found": "a fetus is in the field of view, but its {part} was not found",
    "out_of_view": "the {part} is partly outside the field of view",
    "too_coarse": "the voxel size is above the model's supported range",
    "too_fine": "the voxel size is below the model's supported range",
    "age_out_of_range": "the gestational age is outside the model's supported range",
    "two_heads": "two heads were detected, and neither has been selected for tracking",
    "other_twin": "the detected {part} may belong to the other twin",
    "other_fetus": "the head differs in size or appearance from the head in the reference volume",
    "unclear": "the {part} is too small, obscured or low in contrast for a reliable pose",
    "evidence_disagrees": "independent measurements of the {part} disagree",
    "not_registered": "the {part} could not be registered to the reference volume",
    "moved_within_volume": "the {part} moved during the acquisition of the volume",
    "no_image": "the {part} was fitted to keypoints, with no image to confirm it",
    "step_too_large": "the {part} displacement exceeds the step limit and must be confirmed by the next volume",
    "other_series": "the plan was made for another series",
    "stack_missed": "the plan's stack was prescribed on a volume in which this fetus has no valid pose",
    "stale_geometry": "the field of view moves but the headers do not; correct them or set the plan's header_geometry",
    "unknown_series": "the daemon is not receiving the requested series; an empty name selects the current one",
    "index_mismatch": "the sequence counts navigators from 0, but the volumes are numbered from 1",
    "too_late": "the prescription was ready after its deadline",
}


def format_reason(cause: Cause, part: str = "head") -> str:
    """Return the human-readable message for `cause`, applied to `part` ("head" or "trunk")."""
    return _REASON_TEMPLATES[cause].format(part=part)
