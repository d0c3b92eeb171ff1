"""Measures a model on simulated fetuses and real scans, and refits every calibration entry of its manifest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ....proto.transforms import compute_lps_from_head
from ....tracker import Tracker
from ....tracker.manifest import Manifest
from ...io.labels.landmarks import LabelledScan
from ..conditions import convert_to_labelled_image, convert_to_volume
from ..navigator_benchmark import has_reliable_head_labels
from ..rotating_head import generate_rotating_head_series
from .confidence import ConfidenceSample, fit_confidence_calibration, measure_confidence_sample
from .head_errors import HeadErrorSample, fit_head_error_calibration, measure_head_error_sample
from .registration import RegistrationSample, fit_registration_calibration, measure_registration_samples
from .results import FitResult, InsufficientDataError
from .samples import FIRST_SEED, create_frame, generate_degraded_scans, simulate_fetus


class CalibrationResult(NamedTuple):
    """The refitted manifest. Both dictionaries are keyed by the name of a manifest entry."""

    manifest: Manifest
    fits: dict[str, FitResult]
    skip_reasons: dict[str, str]
    """Why each of the other entries keeps its value."""


@dataclass(eq=False)
class ModelCalibrator:
    """Collects the samples of the model that `tracker` runs, and fits its manifest to them."""

    tracker: Tracker
    confidence_samples: list[ConfidenceSample] = field(default_factory=list)
    head_error_samples: list[HeadErrorSample] = field(default_factory=list)
    registration_samples: list[RegistrationSample] = field(default_factory=list)

    def add_simulated_fetus(self, index: int) -> None:
        """Measure the keypoints of the simulated fetus number `index`.

        Its head is not used: simulated heads are easier than real ones, and would loosen the head's thresholds.
        """
        volume, truth_mm = simulate_fetus(index)
        frame, calibration = create_frame(self.tracker, volume), self.tracker.manifest.confidence_calibration
        self.confidence_samples.append(measure_confidence_sample(frame, truth_mm, calibration))

    def add_scan(self, scan: LabelledScan, scan_index: int, navigator_count: int, series_count: int) -> None:
        """Measure `scan`, `navigator_count` degraded copies and `series_count` series of it, seeded by `scan_index`.

        The weights must not have been trained on `scan`. Without reliable head labels, only its keypoints are used.
        """
        tracker, has_head = self.tracker, has_reliable_head_labels(scan)
        rng = np.random.default_rng(FIRST_SEED + scan_index)
        for degraded in generate_degraded_scans(scan, 1 + navigator_count, rng):
            frame, truth_mm = create_frame(tracker, convert_to_volume(degraded)), degraded.keypoints_mm
            # The head comes first, because its detection can replace the keypoints by those at a better scale.
            if has_head and (sample := measure_head_error_sample(tracker, frame, compute_lps_from_head(truth_mm))):
                self.head_error_samples.append(sample)
            calibration = tracker.manifest.confidence_calibration
            self.confidence_samples.append(measure_confidence_sample(frame, truth_mm, calibration))
        for series_index in range(series_count if has_head else 0):
            seed = FIRST_SEED + scan_index * series_count + series_index
            series = generate_rotating_head_series(convert_to_labelled_image(scan), seed)
            self.registration_samples += measure_registration_samples(tracker, series)

    def fit_manifest(self) -> CalibrationResult:
        """Refit each entry that the samples so far determine, and leave the others unchanged."""
        manifest = self.tracker.manifest
        fitters: dict[str, tuple[Callable[..., FitResult], Sequence[Any]]] = {
            "confidence_calibration": (fit_confidence_calibration, self.confidence_samples),
            "head_error_calibration": (fit_head_error_calibration, self.head_error_samples),
            "registration_calibration": (fit_registration_calibration, self.registration_samples),
        }
        fits, skip_reasons = {}, {}
        for name, (fit_entry, samples) in fitters.items():
            try:
                fits[name] = fit_entry(samples, getattr(manifest, name))
            except InsufficientDataError as error:
                skip_reasons[name] = str(error)
        manifest = replace(manifest, **{name: fit.calibration for name, fit in fits.items()})
        return CalibrationResult(manifest, fits, skip_reasons)
