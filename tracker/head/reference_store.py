"""The reference volume of a series, from which head motion is measured."""

from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np

from ...proto import HeadMotion, Part, Volume
from ..frame import FrameContext
from ..image.band_detection import correct_saturation_bands
from ..image.saturation_bands import BandCorrectedImage
from ..manifest import DEFAULT_REGISTRATION_CALIBRATION, RegistrationCalibration
from ..registration.diffusion_contrast import measure_fluid_signal, predict_diffusion_contrast
from ..registration.distortion import DistortionEstimate
from ..registration.intravolume_motion import IntraVolumeMotion, correct_interleave_motion
from ..registration.reference import Reference
from .config import HEAD_CONFIG
from .landmark_fusion import FusedHeadPose, LandmarkAverage
from .regressor import HeadPrediction
from .result import HeadResult


@dataclass(eq=False)
class ReferenceStore:
    """The reference image and the landmark average. It is modified only after a pose has been accepted."""

    reference: Reference
    index: int
    """The index of the volume from which motion is measured."""
    motion: IntraVolumeMotion | None
    """The intra-volume motion in the reference image, if it could be measured."""
    landmarks: LandmarkAverage
    lps_from_voxel: np.ndarray
    """The affine of the latest volume with a valid head."""
    fluid_signal: float
    """The signal of the brightest tissue in the reference volume, in the scanner's units."""
    calibration: RegistrationCalibration
    """The uncertainty and the thresholds of each registration to this reference."""
    distortion: DistortionEstimate
    _recent_deficits: dict[bool, deque[float]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=8)))
    """1 minus the correlation of the latest accepted registrations, by whether their contrast was the other one."""
    _weighted_reference: Reference | None = None

    def get_typical_deficit(self, has_other_contrast: bool) -> float:
        """Return the median deficit of the recent volumes of that contrast, or an optimistic initial value."""
        return median(self._recent_deficits[has_other_contrast] or [HEAD_CONFIG.initial_deficit])

    def record_registration(self, volume: Volume, correlation: float, has_other_contrast: bool) -> None:
        """Record that a registration of `volume` with this `correlation` was accepted."""
        self._recent_deficits[has_other_contrast].append(1 - correlation)
        self.lps_from_voxel = volume.lps_from_voxel

    def get_weighted_reference(self) -> Reference:
        """Return the reference with the contrast that it would have under diffusion weighting."""
        if self._weighted_reference is None:
            pose, head_scale = self.reference.lps_from_head, self.reference.head_scale
            image = predict_diffusion_contrast(self.reference.image.source, pose, head_scale)
            self._weighted_reference = Reference(image, pose, head_scale)
        return self._weighted_reference

    def convert_to_series_frame(self, prediction: HeadPrediction) -> np.ndarray:
        """Return the 4x4 pose of the series' head frame, given the anatomical pose in `prediction`."""
        return prediction.lps_from_head @ np.linalg.inv(self.landmarks.series_from_anatomical)

    def upgrade_image(self, image: BandCorrectedImage, lps_from_head: np.ndarray, motion: IntraVolumeMotion) -> None:
        """Replace the reference image by `image` if its intra-volume `motion` is much smaller.

        The head frame, at `lps_from_head` in `image`, is not redefined, so no stack moves.
        """
        max_displacement_mm = max(HEAD_CONFIG.max_reference_motion_mm, 3 * motion.displacement_mm)
        if self.motion and self.motion.displacement_mm > max_displacement_mm:
            self.reference = Reference(image, lps_from_head, self.reference.head_scale, mask_void=True)
            self.motion, self._weighted_reference = motion, None
            self.distortion = DistortionEstimate(self.reference, self.lps_from_voxel)


def create_reference(
    frame: FrameContext,
    head: HeadResult,
    fused: FusedHeadPose,
    previous: ReferenceStore | None,
    calibration: RegistrationCalibration = DEFAULT_REGISTRATION_CALIBRATION,
) -> tuple[ReferenceStore | None, HeadResult]:
    """Make `frame` the reference, and return the new store and the head in the redefined head frame.

    `head` is the registration to the `previous` reference, which can be invalid, and `fused` is the anatomical pose.
    `calibration` is the manifest's. If the head moved within the volume, return `previous` and an invalid head.
    """
    volume = frame.volume
    if not head.is_valid:
        # The stacks of the previous head frame keep their anatomical position.
        series_from_anatomical = previous.landmarks.series_from_anatomical if previous else np.eye(4)
        part = Part(True, fused.lps_from_head @ np.linalg.inv(series_from_anatomical), fused.sd_mm, fused.sd_deg)
        head = HeadResult(part, HeadMotion(volume.index), fused.keypoints_mm, fused.head_scale)
    assert head.motion
    image = correct_saturation_bands(frame.normalized_image, head.brain_mm)
    image, motion = correct_interleave_motion(image, volume.lps_from_voxel[:3, 2], head.lps_from_head, head.head_scale)
    if motion and motion.exceeds_limit:
        return previous, HeadResult.from_cause("moved_within_volume")

    # Without a registration, the previous landmarks can belong to another fetus.
    landmarks = previous.landmarks if previous and head.motion.registered else LandmarkAverage()
    landmarks.add_pose(head.lps_from_head, fused)
    old_from_new = landmarks.adopt_anatomical_frame()
    lps_from_head = head.lps_from_head @ old_from_new
    reference = Reference(image, lps_from_head, fused.head_scale, mask_void=True)
    fluid_signal = measure_fluid_signal(volume.data)
    distortion = DistortionEstimate(reference, volume.lps_from_voxel)
    store = ReferenceStore(
        reference, volume.index, motion, landmarks, volume.lps_from_voxel, fluid_signal, calibration, distortion
    )
    return store, replace(
        head,
        part=replace(head.part, lps_from_part=lps_from_head),
        motion=HeadMotion(volume.index, head.motion.registered, *(motion or (None, None))),
        head_scale=fused.head_scale,
        old_from_new=old_from_new,
    )
