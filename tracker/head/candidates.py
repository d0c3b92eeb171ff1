"""Finds the best registration of one volume to the reference, with no more work than its correlation calls for."""

from math import dist

import numpy as np

from ..frame import FrameContext
from ..image.band_detection import HEAD_BOX_MM, correct_saturation_bands
from ..image.image import Image
from ..registration.diffusion_contrast import measure_fluid_signal, predict_diffusion_contrast
from ..registration.filtering import FilteredImage, filter_image
from ..registration.rigid import RegistrationResult
from ..registration.search import PoseSearch
from .config import HEAD_CONFIG
from .reference_store import ReferenceStore


def find_candidate(
    store: ReferenceStore,
    frame: FrameContext,
    initial_pose: np.ndarray,
    *other_poses: np.ndarray,
    use_fast_path: bool = False,
) -> PoseSearch:
    """Register `frame` from around the 4x4 `initial_pose`, and from `other_poses`, which have the same position.

    With `use_fast_path`, only the head's box is preprocessed, and a conclusive result from `initial_pose` is final.
    """
    brain_mm, reference = initial_pose[:3, 3], store.reference
    if use_fast_path:
        search = PoseSearch(
            reference, _filter_head(store, frame.normalize_box(brain_mm, HEAD_BOX_MM), brain_mm), initial_pose
        )
        if _is_conclusive(store, search.result):
            return search
    if not use_fast_path or frame.has_slice_artefacts:
        search = PoseSearch(reference, _filter_head(store, frame.normalized_image, brain_mm), initial_pose)

    if other_search := _search_in_other_contrast(store, frame, search.image, initial_pose):
        # The signal also changes with the receiver's gain. The brain then still matches without a prediction.
        min_correlation = max(other_search.result.correlation, HEAD_CONFIG.min_same_contrast_correlation)
        if search.measure_intracranial_correlation() < min_correlation:
            search = other_search
    # A pose that an earlier search found ambiguous must not become distinct because this one misses the alternative.
    earlier_poses = [pose for pose in frame.head_optima if dist(pose[:3, 3], brain_mm) < HEAD_CONFIG.same_position_mm]
    for pose in *other_poses, *earlier_poses:
        search.add_start(pose)
    search.add_surrounding_starts(initial_pose)
    frame.head_optima += search.list_distinct_poses()
    return search


def _filter_head(store: ReferenceStore, normalized_image: Image, brain_mm: np.ndarray) -> FilteredImage:
    return filter_image(correct_saturation_bands(normalized_image, brain_mm), brain_mm, store.reference.head_scale)


def _is_conclusive(store: ReferenceStore, result: RegistrationResult) -> bool:
    """Return whether `result` correlates so well, for this series, that no other initial pose need be tried."""
    max_deficit = HEAD_CONFIG.max_deficit_ratio * store.get_typical_deficit(False) + HEAD_CONFIG.deficit_margin
    return result.correlation >= max(store.calibration.min_conclusive_correlation, 1 - max_deficit)


def _search_in_other_contrast(
    store: ReferenceStore, frame: FrameContext, image: FilteredImage, initial_pose: np.ndarray
) -> PoseSearch | None:
    """Start a search in which the brighter image has diffusion contrast. Return None if the signals are similar."""
    head_scale, max_ratio = store.reference.head_scale, HEAD_CONFIG.max_signal_ratio
    signal = measure_fluid_signal(frame.volume.data)
    if store.fluid_signal > max_ratio * signal:
        return PoseSearch(store.get_weighted_reference(), image, initial_pose, has_other_contrast=True)
    if signal <= max_ratio * store.fluid_signal:
        return None
    pose = initial_pose
    for _ in range(2):  # the prediction depends on the pose
        weighted = filter_image(predict_diffusion_contrast(image.source, pose, head_scale), pose[:3, 3], head_scale)
        search = PoseSearch(store.reference, weighted, pose, has_other_contrast=True)
        pose = search.result.lps_from_head
    return search
