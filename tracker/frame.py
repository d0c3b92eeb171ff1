"""One volume and the intermediate results that the pipeline's stages share."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from os import process_cpu_count

import numpy as np

from ..proto import Volume
from ..proto.keypoints import BRAIN, EYES
from .image.bias_field import correct_bias_field
from .image.image import Image
from .image.preprocessing import PreprocessedImage, preprocess_image
from .keypoints.detector import KeypointDetection, KeypointDetector, TemporalPrior
from .keypoints.refinement import KeypointRefiner
from .timer import StageTimer

_PREPROCESSING_THREAD = ThreadPoolExecutor(1, "preprocessing")


class FrameContext:
    """Computes each shared result when a stage first needs it, and at most once.

    `prior` holds the previous volume's keypoints. `refiner` is None for a model with no refinement network.
    `on_head_search` is called before the head is searched for in the full field of view.
    """

    def __init__(
        self,
        volume: Volume,
        prior: TemporalPrior,
        detector: KeypointDetector,
        refiner: KeypointRefiner | None,
        on_head_search: Callable[[], None] = lambda: None,
    ) -> None:
        self.volume = volume
        self.on_head_search = on_head_search
        self.timer = StageTimer()
        self.head_optima: list[np.ndarray] = []
        """The 4x4 poses at which earlier searches in this volume registered the head best."""
        self._raw_image = Image(volume.data, volume.lps_from_voxel)
        self._get_preprocessed: Callable[[], PreprocessedImage] = partial(preprocess_image, self._raw_image)
        self._prior = prior
        self._detector = detector
        self._refiner = refiner
        self._detection: KeypointDetection | None = None
        self._refined_mm: dict[int, np.ndarray] = {}  # by keypoint index

    def start_preprocessing(self) -> None:
        """Start to compute `normalized_image` on another core. With one core, it would delay the prescription."""
        if process_cpu_count() != 1:
            self._get_preprocessed = _PREPROCESSING_THREAD.submit(self._get_preprocessed).result

    @cached_property
    def _preprocessed(self) -> PreprocessedImage:
        preprocessed = self._get_preprocessed()
        self.timer.record_stage("prepare")
        return preprocessed

    @property
    def has_slice_artefacts(self) -> bool:
        """Whether `normalized_image` has corrected slices."""
        return self._preprocessed.has_slice_artefacts

    @property
    def normalized_image(self) -> Image:
        """The volume after correction of slice artefacts and of the bias field, and after intensity normalization."""
        return self._preprocessed.image

    def normalize_box(self, centre_mm: np.ndarray, extent_mm: np.ndarray) -> Image:
        """Return a faster approximation of the box of `normalized_image` around the (3,) LPS position `centre_mm`.

        It reads only the voxels within the (3,) side lengths `extent_mm`, and does not correct slice artefacts.
        """
        image = correct_bias_field(self._raw_image.get_view_around(centre_mm, extent_mm))
        self.timer.record_stage("prepare")
        return image

    @property
    def has_detection(self) -> bool:
        """Whether the keypoint network has run on this volume."""
        return self._detection is not None

    def get_detection(self) -> KeypointDetection:
        """Return the keypoint detection, running the keypoint network on the first call."""
        if self._detection is None:
            image = self.normalized_image
            self._detection = self._detector.detect_keypoints(self.volume, image, self._prior, self.timer)
        return self._detection

    def detect_at_scale(self, head_scale: float) -> KeypointDetection:
        """Run the keypoint network on the full field of view, resampled for a head of `head_scale`.

        Later stages use the result only if it is passed to `set_detection`.
        """
        return self._detector.detect_at_scale(self.volume, self.normalized_image, head_scale, self._prior, self.timer)

    def set_detection(self, detection: KeypointDetection) -> None:
        """Make `detection` the one that later stages use."""
        self._detection = detection
        self._refined_mm.clear()

    def get_refined_keypoints_mm(self, indices: Iterable[int] = EYES) -> np.ndarray:
        """Return the detected (16, 3) keypoints in LPS mm, after refinement of those in `indices`.

        The default is what a head pose needs. The refinement network processes each keypoint at most once.
        """
        keypoints_mm = self.get_detection().skeleton.keypoints_mm
        missing_indices = [index for index in indices if index != BRAIN and index not in self._refined_mm]
        if self._refiner and missing_indices:
            refined_mm = self._refiner.refine_keypoints(self.normalized_image, keypoints_mm, np.array(missing_indices))
            self._refined_mm |= {index: refined_mm[index] for index in missing_indices}
        self.timer.record_stage("close_up")
        return np.array([self._refined_mm.get(index, position_mm) for index, position_mm in enumerate(keypoints_mm)])
