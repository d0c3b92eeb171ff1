"""The conditions of the navigator benchmark: degradations that imitate difficult protocols in a real scan."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...proto import Volume
from ...proto.keypoints import BRAIN, EYES
from ...proto.transforms import normalize_vectors
from ...tracker.body.growth import compute_growth_scales
from ...tracker.image.image import Image
from ...tracker.image.saturation_bands import SaturationBand
from ..io.labels.landmarks import LabelledScan
from ..simulation import artefacts, degradations
from ..simulation.exam import LabelledImage
from ..simulation.navigator import add_saturation_band, make_slice_band, resample_to_navigator

FOV_OFFSET_SD_MM = 10.0
"""Standard deviation, along each axis, of the field of view's centre from the brain."""
BAND_OFFSET_SD_MM = 10.0
"""Standard deviation of a saturation band's distance from the brain's centre, at 30 weeks."""
_UNLIMITED_FOV_MM = 1e3


class Condition(NamedTuple):
    """A set of degradations. The defaults leave a scan unchanged."""

    voxel_mm: float | None = None
    """Voxel size of a navigator centred on the head. None keeps the scan's own grid."""
    snr: float | None = None
    """Brain signal divided by the SD of the added noise. None adds no noise."""
    band_depths: tuple[float | None, ...] = ()
    """Depth of each saturation band, from 0 to 1. None draws the band's depth and width at random."""
    band_through_eye: bool = False
    """Whether the bands intersect an eye. Otherwise they pass near the centre of the brain."""
    scale: float = 1.0
    """Isotropic scale factor on the entire scan."""
    weeks: float | None = None
    """Gestational age to whose head size the scan is scaled. It overrides `scale`."""
    dark_eye: bool = False
    enlarged_ventricles: bool = False
    slab_mm: float | None = None
    """Thickness along k to which the scan is cropped about the head."""
    echo_time_factor: float = 1.0


NAVIGATOR_CONDITIONS = {
    "navigator": Condition(voxel_mm=6, snr=15),
    "band": Condition(voxel_mm=6, snr=15, band_depths=(0.8,)),
    "band_through_eye": Condition(voxel_mm=6, snr=15, band_depths=(0.9,), band_through_eye=True),
    "band_snr_7": Condition(voxel_mm=6, snr=7, band_depths=(0.8,)),
    "band_size_0.75": Condition(voxel_mm=6, snr=15, band_depths=(0.8,), scale=0.75),
    "navigator_8_mm": Condition(voxel_mm=8, snr=15),
}
"""The conditions that are pooled in the benchmark's row `all_navigators`."""
CONDITIONS = NAVIGATOR_CONDITIONS | {
    "two_bands_5_mm": Condition(voxel_mm=5, snr=12, band_depths=(None, None)),
    "band_18_weeks_5_mm": Condition(voxel_mm=5, snr=15, band_depths=(None,), weeks=18),
    "size_0.66": Condition(voxel_mm=3, snr=25, scale=0.66),
    "18_weeks": Condition(voxel_mm=3, snr=25, weeks=18),
    "dark_eye": Condition(snr=25, dark_eye=True),
    "wide_ventricles": Condition(snr=25, enlarged_ventricles=True),
    "slab_70_mm": Condition(snr=25, slab_mm=70),
    "long_echo": Condition(snr=10, echo_time_factor=2),
}
"""Every condition, by its row name in `summary.json`."""


def convert_to_labelled_image(scan: LabelledScan) -> LabelledImage:
    """Return the real `scan` as a float32 image, with the head scale of its stated or estimated gestational age."""
    image = Image(np.ascontiguousarray(scan.volume.data, np.float32), scan.volume.lps_from_voxel)
    return LabelledImage(image, scan.keypoints_mm, compute_growth_scales(scan.estimated_weeks).head)


def convert_to_volume(scan: LabelledImage, index: int = 0) -> Volume:
    """Return the image of `scan` as volume `index` of a series that states neither a gestational age nor a TR."""
    return Volume("benchmark", index, scan.image.data, scan.image.lps_from_voxel)


def apply_condition(condition: Condition, scan: LabelledImage, rng: np.random.Generator) -> LabelledImage:
    """Return `scan` degraded as `condition` specifies, with positions, bands and noise drawn from `rng`."""
    scale = compute_growth_scales(condition.weeks).head / scan.head_scale if condition.weeks else condition.scale
    scan = degradations.scale_scan(scan, scale)
    if condition.dark_eye:
        scan = degradations.darken_eye(scan, int(rng.choice(EYES)))
    if condition.enlarged_ventricles:
        scan = degradations.enlarge_ventricles(scan, rng)
    if condition.echo_time_factor != 1:
        scan = degradations.lengthen_echo_time(scan, condition.echo_time_factor)
    for depth in condition.band_depths:
        scan = add_saturation_band(scan, _draw_band(scan, depth, condition.band_through_eye, rng))
    centre_mm = rng.normal(scan.keypoints_mm[BRAIN], FOV_OFFSET_SD_MM)
    if condition.voxel_mm:
        scan = resample_to_navigator(scan, condition.voxel_mm, centre_mm)
    if condition.slab_mm:
        centre_mm = rng.normal(scan.keypoints_mm[BRAIN], FOV_OFFSET_SD_MM / 3)
        slab_fov_mm = np.array([_UNLIMITED_FOV_MM, _UNLIMITED_FOV_MM, condition.slab_mm])
        scan = replace(scan, image=scan.image.crop_around(centre_mm, slab_fov_mm))
    return degradations.add_noise_at_snr(scan, condition.snr, rng) if condition.snr else scan


def _draw_band(scan: LabelledImage, depth: float | None, through_eye: bool, rng: np.random.Generator) -> SaturationBand:
    if through_eye:
        point_mm = scan.keypoints_mm[rng.choice(EYES)]
    else:
        point_mm = rng.normal(scan.keypoints_mm[BRAIN], BAND_OFFSET_SD_MM * scan.head_scale)
    if depth is None:
        return artefacts.draw_saturation_band(point_mm, rng)
    return make_slice_band(normalize_vectors(rng.standard_normal(3)), point_mm, depth)
