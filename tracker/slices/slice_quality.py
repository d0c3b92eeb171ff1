"""Detection of signal loss and blur in the brain of an anatomical slice, which motion during its echo train causes.

Both measures are compared with earlier slices of the same stack, so they do not depend on the protocol or the coil.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter, zoom

from ...proto.transforms import normalize_vectors


@dataclass(frozen=True)
class SliceQualityConfig:
    """The constants of the test. The limits were set on three real HASTE stacks of one fetus with simulated motion."""

    brain_centre_mm: tuple[float, float, float] = (0.0, 2.0, 4.0)
    """The centre of an ellipsoid that lies above the skull base at 30 weeks, in the head's frame."""
    brain_radii_mm: tuple[float, float, float] = (37.0, 46.0, 32.0)
    """Its semi-axes. The following radii are in units of this ellipsoid."""
    max_scored_radius: float = 0.85
    """A slice is scored only if it comes this close to the centre."""
    signal_radius: float = 0.9
    """The signal is measured within this radius, which excludes the skull."""
    sharpness_radius: float = 1.2
    """The sharpness is measured within this radius, which includes the strong edges of the cortex and the skull."""
    surroundings_radii: tuple[float, float] = (1.3, 2.0)
    """The range of radii of the surrounding tissue, which predicts the signal until the stack has a baseline."""
    signal_smoothing_mm: float = 5.0
    """The standard deviation of the Gaussian that removes anatomical detail from the signal."""
    signal_percentile: float = 15.0
    """This low percentile of the smoothed brain is its signal, because a rotation darkens only a part of it."""
    surroundings_percentile: float = 30.0
    """This percentile of the surroundings is solid tissue, which is darker than an intact T2-weighted brain."""
    min_resolution_mm: float = 1.05
    """Smaller pixels are assumed to be interpolated, and are resampled to this size for the sharpness."""
    gradient_scales: tuple[float, float] = (0.5, 0.9)
    """The standard deviations of the fine and the coarse Gaussian filter, in pixels."""
    initial_sharpness: float = 0.3
    """The sharpness that is expected until the stack has a baseline. Motion-free real slices have about 0.45."""
    baseline_percentile: float = 60.0
    """This percentile of the earlier slices is the sharpness baseline, which blurred slices then hardly lower."""
    max_coil_gradient_per_mm: float = 0.02
    """The largest relative change of coil sensitivity per mm."""
    min_signal_ratio: float = 0.8
    """The lowest accepted ratio of a central slice's signal to the baseline."""
    min_sharpness_ratio: float = 0.6
    """The lowest accepted ratio of a central slice's sharpness to the baseline."""
    edge_reduction: float = 0.6
    """Both limits fall by this factor times the fourth power of the slice's radius, to allow for partial volume."""


SLICE_QUALITY_CONFIG = SliceQualityConfig()
MIN_ACCEPTED_SCORE = 0.5
"""The score of a slice that is exactly at a limit."""

# The pixel offsets along which the sharpness is measured, because motion can blur one direction alone.
_STEPS = (1, 0), (1, 1), (0, 1), (-1, 1)
# The fewest brain pixels from which the measures are computed.
_MIN_PIXEL_COUNT = 30


class SliceQuality(NamedTuple):
    """The result for one slice."""

    score: float | None = None
    """From 0 to 1, where 1 is as good as the baseline. None if the slice has too little brain to be scored."""
    cause: Literal["signal_loss", "blur"] | None = None
    """Why the score is under `MIN_ACCEPTED_SCORE`, or None if the slice is accepted."""


class SliceQualityScorer:
    """Scores the slices of one stack, in their order of arrival."""

    def __init__(self, config: SliceQualityConfig = SLICE_QUALITY_CONFIG) -> None:
        """Start a stack that has no baseline, with the constants in `config`."""
        self._config = config
        self._signal_by_position: dict[float, float] = {}
        """The signal of each earlier slice without signal loss, by its position in mm along the normal."""
        self._sharpness_by_position: dict[float, np.ndarray] = {}
        """The sharpness of each accepted slice."""
        self._normal: np.ndarray | None = None
        """The normal of the first slice. Those of later slices can have the opposite sign."""
        self._sharpnesses = [np.full(len(_STEPS), config.initial_sharpness)]

    def score_slice(self, pixels: np.ndarray, head_from_pixel: np.ndarray, head_scale: float) -> SliceQuality:
        """Return the quality of the magnitude image `pixels` (W, H), and add its measures to the stack's baseline.

        `head_from_pixel` (4, 4) maps the pixel indices (i, j, 0) to mm in the head's frame. `head_scale` is the
        head's linear size relative to that at 30 weeks.
        """
        config = self._config
        image, radii = _crop_around_brain(pixels, head_from_pixel, head_scale, config)
        if np.count_nonzero(radii < config.signal_radius) < _MIN_PIXEL_COUNT or radii.min() > config.max_scored_radius:
            return SliceQuality()
        pixel_mm = np.linalg.norm(head_from_pixel[:3, :2], axis=0)
        signal = _measure_signal(image, radii < config.signal_radius, pixel_mm, config)
        if signal <= 0:
            return SliceQuality(0.0, "signal_loss")
        sharpness = _measure_sharpness(image, radii < config.sharpness_radius, pixel_mm, config)
        position_mm = self._compute_position_mm(head_from_pixel)
        signal_baseline = self._predict_signal(position_mm) or _estimate_initial_signal(image, radii, config)
        sharpness_baseline = self._predict_sharpness(position_mm)
        sharpness_ratio = np.min(sharpness / np.maximum(sharpness_baseline, np.finfo(np.float32).eps))

        edge_factor = 1 - config.edge_reduction * radii.min() ** 4
        signal_score = _convert_to_score(signal / max(signal_baseline, signal), edge_factor * config.min_signal_ratio)
        if signal_score < MIN_ACCEPTED_SCORE:  # not a baseline for sharpness either, because noise looks sharp
            return SliceQuality(signal_score, "signal_loss")
        self._signal_by_position[position_mm] = signal
        self._sharpnesses.append(sharpness)
        score = min(signal_score, _convert_to_score(sharpness_ratio, edge_factor * config.min_sharpness_ratio))
        if score < MIN_ACCEPTED_SCORE:
            return SliceQuality(score, "blur")
        self._sharpness_by_position[position_mm] = sharpness
        return SliceQuality(score)

    def _compute_position_mm(self, head_from_pixel: np.ndarray) -> float:
        """Return the signed distance of the plane of `head_from_pixel` (4, 4) from the head's origin."""
        normal = normalize_vectors(np.cross(*head_from_pixel[:3, :2].T))
        if self._normal is None:
            self._normal = normal
        return float(np.sign(normal @ self._normal) * normal @ head_from_pixel[:3, 3])

    def _predict_signal(self, position_mm: float) -> float | None:
        """Return the signal that the nearest earlier slices predict at `position_mm`, or None if there are none.

        Coil sensitivity varies along the stack. Between two slices the signal is therefore interpolated, and beyond
        the outermost one it is allowed to fall at the steepest plausible rate.
        """
        if not self._signal_by_position:
            return None
        positions_mm, signals = np.transpose(sorted(self._signal_by_position.items()))
        extrapolation_mm = max(positions_mm[0] - position_mm, position_mm - positions_mm[-1], 0)
        log_signal = np.interp(position_mm, positions_mm, np.log(signals))
        return float(np.exp(log_signal - self._config.max_coil_gradient_per_mm * extrapolation_mm))

    def _predict_sharpness(self, position_mm: float) -> np.ndarray:
        """Return the (4,) sharpness of the stack, or that of the accepted slice nearest to `position_mm` if lower."""
        stack_sharpness = np.percentile(self._sharpnesses, self._config.baseline_percentile, axis=0)
        nearest_mm = min(self._sharpness_by_position, key=lambda other_mm: abs(other_mm - position_mm), default=np.nan)
        return np.minimum(stack_sharpness, self._sharpness_by_position.get(nearest_mm, stack_sharpness))


def _estimate_initial_signal(image: np.ndarray, radii: np.ndarray, config: SliceQualityConfig) -> float:
    """Return the signal of the solid tissue around the brain in `image`, whose pixels have `radii`, or 0 if none."""
    surroundings = image[(radii > config.surroundings_radii[0]) & (radii < config.surroundings_radii[1])]
    return float(np.percentile(surroundings, config.surroundings_percentile)) if surroundings.size else 0.0


def _crop_around_brain(
    pixels: np.ndarray, head_from_pixel: np.ndarray, head_scale: float, config: SliceQualityConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return the part of `pixels` around the brain, and each pixel's distance from its centre in brain radii."""
    radii_mm = head_scale * np.array(config.brain_radii_mm)
    axes = head_from_pixel[:3, :2] / radii_mm[:, None]
    origin = (head_from_pixel[:3, 3] - head_scale * np.array(config.brain_centre_mm)) / radii_mm
    pixel_from_ball = np.linalg.pinv(axes)
    centre = -pixel_from_ball @ origin
    half_extent = config.surroundings_radii[1] * np.linalg.norm(pixel_from_ball, axis=1)
    start, stop = np.clip([centre - half_extent, centre + half_extent + 1], 0, pixels.shape).astype(int)
    i, j = np.ogrid[start[0] : stop[0], start[1] : stop[1]]
    squared_radii = sum((axis[0] * i + axis[1] * j + offset) ** 2 for axis, offset in zip(axes, origin, strict=True))
    return pixels[start[0] : stop[0], start[1] : stop[1]].astype(np.float32), np.sqrt(squared_radii)


def _measure_signal(image: np.ndarray, mask: np.ndarray, pixel_mm: np.ndarray, config: SliceQualityConfig) -> float:
    """Return the intensity of the darkest region of `image` within `mask`, for pixels of size `pixel_mm` (2,)."""
    sd_pixels = config.signal_smoothing_mm / pixel_mm
    local_sums = gaussian_filter(image * mask, sd_pixels)[mask]
    local_weights = gaussian_filter(mask.astype(np.float32), sd_pixels)[mask]
    return float(np.percentile(local_sums / local_weights, config.signal_percentile))


def _measure_sharpness(
    image: np.ndarray, mask: np.ndarray, pixel_mm: np.ndarray, config: SliceQualityConfig
) -> np.ndarray:
    """Return the (4,) sharpness of `image` within `mask` along each of `_STEPS`, for pixels of size `pixel_mm` (2,).

    The sharpness is the relative excess of the RMS gradient at the fine scale over that at the coarse scale. It is
    near 0 for a blurred image, which further smoothing hardly changes.
    """
    if pixel_mm.min() < config.min_resolution_mm:
        factors = np.minimum(pixel_mm / config.min_resolution_mm, 1)
        image, mask = zoom(image, factors), zoom(mask, factors, order=0)
    i, j = np.nonzero(mask)

    def compute_rms_gradients(sd_pixels: float) -> np.ndarray:
        padded = np.pad(gaussian_filter(image, sd_pixels), 1, "edge")
        return np.array([np.linalg.norm(padded[i + 1 + di, j + 1 + dj] - padded[i + 1, j + 1]) for di, dj in _STEPS])

    fine, coarse = map(compute_rms_gradients, config.gradient_scales)
    return fine / np.maximum(coarse, np.finfo(np.float32).tiny) - 1


def _convert_to_score(ratio: float, min_ratio: float) -> float:
    """Return the score that is linear in `ratio`, and is `MIN_ACCEPTED_SCORE` at `min_ratio` and 1 at a ratio of 1."""
    return float(np.clip(1 - (1 - MIN_ACCEPTED_SCORE) * (1 - ratio) / (1 - min_ratio), 0, 1))
