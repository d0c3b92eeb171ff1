"""The set of networks that a tracker runs."""

from typing import NamedTuple

from ..engines import Engine
from .body.model import BodyModel
from .head.regressor import HeadPoseRegressor
from .keypoints.detector import KeypointDetector
from .keypoints.refinement import KeypointRefiner
from .manifest import Manifest


class Networks(NamedTuple):
    """The networks of a model directory, loaded on an engine."""

    keypoints: Engine
    head: HeadPoseRegressor
    refiner: KeypointRefiner | None
    tracking: Engine | None = None
    """A smaller keypoint network for the crop around a tracked fetus. Without one, `keypoints` is used."""
    planned_crop_sides: tuple[int, ...] = ()
    """If not empty, every crop is a cube with one of these sides, in voxels, for which the engine is prepared."""
    fingerprint: str = ""
    """The hash of the model directory's ONNX files."""

    def create_detector(self, body: BodyModel, manifest: Manifest) -> KeypointDetector:
        """Return a keypoint detector with the bone lengths of `body` and the calibration in `manifest`."""
        calibration = manifest.confidence_calibration
        return KeypointDetector(self.keypoints, body, calibration, self.tracking, self.planned_crop_sides)
