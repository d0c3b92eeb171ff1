"""The effect of the manifest's registration calibration on head tracking."""

from dataclasses import replace

import pytest

from fetaltrack.tracker import Tracker
from fetaltrack.tracker.manifest import RegistrationCalibration


def test_tracker_applies_the_registration_calibration(tracker, frames):
    def track_second_head(calibration):
        manifest = replace(tracker.manifest, registration_calibration=calibration)
        recalibrated = Tracker(tracker.networks, manifest, tracker.body)
        return [recalibrated.step(volume).head for volume, _ in frames[:2]][1]

    # The term that `sd_factor` scales adds to that of the correlation deficit. These factors are large enough
    # for the intra-volume motion to be insignificant, which would add a third term.
    variances = [track_second_head(RegistrationCalibration(factor, 0.0, 0.0)).sd_mm ** 2 for factor in (12, 24, 36)]
    assert variances[1] > variances[0]
    assert (variances[2] - variances[0]) / (variances[1] - variances[0]) == pytest.approx((9 - 1) / (4 - 1))
    strict = RegistrationCalibration(min_correlation=1.0, min_noisy_correlation=1.0)
    assert track_second_head(strict).cause == "not_registered"
