"""The manifest of a model directory: supported inputs, training data and calibration."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Protocol

import msgspec
import numpy as np

from ..proto import FileFormatError, Volume
from ..proto.causes import Cause

FORMAT_VERSION = 1
DEFAULT_MODEL_DIRECTORY = Path(__file__).with_name("model")
MANIFEST_FILE = "manifest.json"

# Each is bounded above, so that infinity is rejected too.
_Factor = Annotated[float, msgspec.Meta(gt=0, le=100)]
_Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


def compute_fingerprint(values: np.ndarray) -> str:
    """Return 12 hexadecimal digits of the SHA-256 hash of `values`, an array of any shape, as float32."""
    return sha256(np.nan_to_num(values).astype("<f4").tobytes()).hexdigest()[:12]


class TrainingExample(Protocol):
    """A labelled scan or a keypoint series."""

    @property
    def exam(self) -> str:
        """The name of the examination that the example belongs to."""
        ...

    @property
    def fingerprint(self) -> str:
        """The hash of the example's content, from `compute_fingerprint`."""
        ...


@dataclass(frozen=True)
class ConfidenceCalibration:
    """Coefficients of three logistic models that give the probability that a keypoint is within 10 mm.

    They depend on the weights of the keypoint network. `fetaltrack calibrate` refits the first two.
    """

    peak_intercept: float
    """Log-odds that a heatmap peak with a probability mass of 1 is a true keypoint."""
    peak_log_mass_weight: float
    """Log-odds per unit of the natural logarithm of the peak's mass."""
    limb_intercept: float
    """Log-odds of a traced limb joint whose marginal probability and parent confidence are both 0.5."""
    limb_marginal_weight: float
    """Weight of the log-odds of the traced joint's marginal probability."""
    limb_parent_weight: float
    """Weight of the log-odds of the parent joint's confidence."""
    residual_midpoint_mm: float
    """Body-fit residual at which a keypoint's confidence is halved."""
    residual_scale_mm: Annotated[float, msgspec.Meta(gt=0)]
    """Increase in the body-fit residual that lowers the log-odds of the confidence multiplier by 1."""


DEFAULT_CALIBRATION = ConfidenceCalibration(
    # Logistic regression on simulated scans, then adjusted to be more conservative on real scans.
    peak_intercept=4.6,
    peak_log_mass_weight=1.25,
    # Logistic regression.
    limb_intercept=-1.1,
    limb_marginal_weight=1.45,
    limb_parent_weight=0.5,
    # Hand-set. The midpoint is 1.5 times the inlier threshold of the body fit.
    residual_midpoint_mm=18.0,
    residual_scale_mm=2.5,
)
"""The calibration of any model whose manifest has no `confidence_calibration` entry."""


@dataclass(frozen=True)
class HeadErrorCalibration:
    """Factors on the errors that the head network predicts. Every threshold and SD uses the scaled errors."""

    position_factor: _Factor = 1.0
    orientation_factor: _Factor = 1.0


UNSCALED_HEAD_ERRORS = HeadErrorCalibration()
"""The calibration of any model whose manifest has no `head_error_calibration` entry."""


@dataclass(frozen=True)
class RegistrationCalibration:
    """The uncertainty and the acceptance thresholds of a head registration.

    A correlation is that of the locally normalized images. The defaults were tuned on simulations and on real scans.
    """

    sd_factor: _Factor = 3.5
    """Scales the least-squares SD, since smoothed samples are correlated and distortion is not rigid."""
    error_mm_per_deg: _Fraction = 0.003
    error_deg_per_deg: _Fraction = 0.012
    """The error added for each degree of rotation from the reference, by scanner-fixed artefacts."""
    min_correlation: _Fraction = 0.66
    """A registration must reach this."""
    min_noisy_correlation: _Fraction = 0.45
    """This suffices instead for a registration that correlates clearly better than every other orientation."""
    min_conclusive_correlation: _Fraction = 0.72
    """Below this, other initial poses are always tried."""


DEFAULT_REGISTRATION_CALIBRATION = RegistrationCalibration()
"""The calibration of any model whose manifest has no `registration_calibration` entry."""


@dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`. The field names are the keys of that file."""

    voxel_mm: tuple[float, float]
    """Minimum and maximum voxel side for which a pose can be valid."""
    gestational_weeks: tuple[float, float]
    """Minimum and maximum gestational age for which a pose can be valid."""
    real_exams: list[str]
    """Exams whose images were used in training. Names are site-specific, so the default model lists none."""
    motion_exams: list[str]
    """Exams whose keypoint series were used in training. The default model lists none."""
    fingerprints: list[str] = field(default_factory=list)
    """Fingerprints of every scan and keypoint series used in training."""
    confidence_calibration: ConfidenceCalibration = DEFAULT_CALIBRATION
    head_error_calibration: HeadErrorCalibration = UNSCALED_HEAD_ERRORS
    registration_calibration: RegistrationCalibration = DEFAULT_REGISTRATION_CALIBRATION

    @classmethod
    def load(cls, directory: Path) -> Manifest:
        """Read the manifest in `directory`. Raise `FileFormatError` if it is missing or unsupported."""
        try:
            entries = msgspec.json.decode((directory / MANIFEST_FILE).read_bytes(), type=dict)
            version = entries.pop("format_version")
            if version == FORMAT_VERSION:
                return cls.from_dict(entries)
        except (OSError, ValueError, KeyError, msgspec.DecodeError) as error:
            raise FileFormatError(
                f"{directory} is not a model directory: cannot read {MANIFEST_FILE} ({error}); "
                "use a directory written by `fetaltrack train`"
            ) from error
        raise FileFormatError(
            f"{directory} has model format {version}, but this release reads format {FORMAT_VERSION}; "
            "use the release that wrote the model"
        )

    @classmethod
    def from_dict(cls, entries: dict[str, Any]) -> Manifest:
        """Build a manifest from `entries`, as returned by `to_dict`, and validate their types."""
        return msgspec.convert(entries, cls)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as built-in types, for JSON or a training checkpoint."""
        return asdict(self)

    def to_json(self) -> str:
        """Return the text of `manifest.json`."""
        return json.dumps({"format_version": FORMAT_VERSION} | self.to_dict()) + "\n"

    def save(self, directory: Path) -> None:
        """Write `manifest.json` into `directory`."""
        (directory / MANIFEST_FILE).write_text(self.to_json())

    def find_training_exams(self, examples: Iterable[TrainingExample], exam_names: list[str]) -> set[str]:
        """Return the exams among `examples` that were used in training, even in part.

        An example matches if its exam is in `exam_names` or its fingerprint is in this manifest.
        """
        return {
            example.exam
            for example in examples
            if example.exam in exam_names or example.fingerprint in self.fingerprints
        }

    def check_supported_range(self, volume: Volume) -> Cause | None:
        """Return the cause code if the voxel size or gestational age of `volume` is unsupported, else None."""
        min_voxel_mm, max_voxel_mm = self.voxel_mm
        min_weeks, max_weeks = self.gestational_weeks
        voxel_mm = volume.voxel_mm.round(2)
        weeks = volume.gestational_weeks
        if voxel_mm.max() > max_voxel_mm:
            return "too_coarse"
        if voxel_mm.min() < min_voxel_mm:
            return "too_fine"
        if weeks is not None and not min_weeks <= weeks <= max_weeks:
            return "age_out_of_range"
        return None
