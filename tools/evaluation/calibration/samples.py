"""The labelled volumes on which a model is calibrated, and the networks' outputs on them before any validation."""

from collections.abc import Iterator
from itertools import chain, cycle, islice

import numpy as np

from ....proto import Volume
from ....tracker import Tracker
from ....tracker.frame import FrameContext
from ....tracker.head.config import HEAD_CONFIG
from ....tracker.head.detection import detect_heads
from ....tracker.head.landmark_fusion import FusedHeadPose, fuse_with_eye_landmarks
from ....tracker.head.regressor import HeadPrediction
from ....tracker.keypoints.detector import EMPTY_PRIOR
from ...io.labels.landmarks import LabelledScan
from ...simulation.exam import LabelledImage
from ...simulation.series import SimulatedSeries
from ..conditions import NAVIGATOR_CONDITIONS, Condition, apply_condition, convert_to_labelled_image

FIRST_SEED = 1_000_000
"""The seeds of a calibration start here, so that `evaluate` checks it on other random volumes."""


def simulate_fetus(index: int) -> tuple[Volume, np.ndarray]:
    """Return one volume of the simulated fetus number `index`, with its (16, 3) keypoints in LPS mm."""
    return next(iter(SimulatedSeries(1, FIRST_SEED + index)))


def generate_degraded_scans(scan: LabelledScan, count: int, rng: np.random.Generator) -> Iterator[LabelledImage]:
    """Yield `count` copies of `scan`: the first as acquired, and the others under each navigator condition in turn.

    A keypoint that is `doubtful` or model-labelled is NaN.
    """
    image = convert_to_labelled_image(scan)
    is_unreliable = scan.doubtful | scan.model_labelled
    for condition in islice(chain([Condition()], cycle(NAVIGATOR_CONDITIONS.values())), count):
        degraded = apply_condition(condition, image, rng)
        keypoints_mm = np.where(is_unreliable[:, None], np.nan, degraded.keypoints_mm)
        yield LabelledImage(degraded.image, keypoints_mm, degraded.head_scale)


def create_frame(tracker: Tracker, volume: Volume) -> FrameContext:
    """Return the context in which the networks of `tracker` process `volume` as the first of a series."""
    networks = tracker.networks
    return FrameContext(volume, EMPTY_PRIOR, networks.create_detector(tracker.body, tracker.manifest), networks.refiner)


def detect_labelled_head(
    tracker: Tracker, frame: FrameContext, true_lps_from_head: np.ndarray
) -> tuple[HeadPrediction, FusedHeadPose] | None:
    """Return the prediction and the fused pose of the head at `true_lps_from_head` (4, 4) in `frame`, or None.

    The predicted errors are those of the manifest of `tracker`. They reject no head, so that a network that overstates
    them still gives samples.
    """
    regressor = tracker.networks.head.replace_calibration(tracker.manifest.head_error_calibration)
    for head in detect_heads(regressor, frame):
        prediction = head.prediction
        is_near = np.linalg.norm(prediction.brain_mm - true_lps_from_head[:3, 3]) < HEAD_CONFIG.same_head_mm
        if is_near and prediction.head_probability >= HEAD_CONFIG.min_valid_head_probability:
            keypoints_mm = frame.get_refined_keypoints_mm()
            return prediction, fuse_with_eye_landmarks(
                prediction, keypoints_mm, frame.get_detection().are_eyes_reliable
            )
    return None
