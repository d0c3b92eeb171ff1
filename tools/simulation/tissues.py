"""Random EPI contrast of fetal tissues, drawn from ranges that are wider than those of real scans."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .shapes import Tissue


class TissueRanges(NamedTuple):
    """The (low, high) ranges from which an exam's contrast and body build are drawn uniformly."""

    decay_exponent: tuple[float, float]
    """Power to which every solid tissue's signal is raised. A longer echo time or a higher B0 increases it."""
    girth_factor: tuple[float, float]
    """Factor on the girth that is typical for the gestational age."""
    is_high_contrast: bool = False
    """If true, every fetus has the same tissues, and its joints have more contrast than in real scans."""
    maternal_gain: tuple[float, float] = (1.0, 1.0)
    """Gain on all maternal solid tissue."""
    fluid_gain: tuple[float, float] = (1.0, 1.0)
    """Gain on all free fluid, which diffusion weighting attenuates."""


TRAINING_RANGES = TissueRanges(decay_exponent=(0.65, 1.45), girth_factor=(0.92, 1.22))
"""Gradient-echo EPI, the default."""
LONG_ECHO_RANGES = TRAINING_RANGES._replace(decay_exponent=(0.8, 1.5), maternal_gain=(0.08, 0.5))
"""Low-field or spin-echo EPI."""
DIFFUSION_RANGES = TRAINING_RANGES._replace(
    decay_exponent=(0.9, 1.5), maternal_gain=(0.15, 0.7), fluid_gain=(0.1, 0.55)
)
"""Diffusion-weighted EPI."""
OUT_OF_DISTRIBUTION_RANGES = TissueRanges(decay_exponent=(1.55, 1.8), girth_factor=(1.24, 1.32))
"""Reserved for evaluation: training never draws from these ranges."""
HIGH_CONTRAST_RANGES = TRAINING_RANGES._replace(is_high_contrast=True)
"""An easier task, for comparing networks after short training runs."""


@dataclass(frozen=True)
class Tissues:
    """The tissues of one exam, and the `ranges` from which they were drawn."""

    ranges: TissueRanges
    skin: Tissue
    muscle: Tissue
    bone: Tissue
    cartilage: Tissue
    brain: Tissue
    csf: Tissue
    eye: Tissue
    lung: Tissue
    blood: Tissue
    liver: Tissue
    kidney: Tissue
    bowel: Tissue
    urine: Tissue
    maternal_gain: float = 1.0
    fluid_gain: float = 1.0


def draw_tissues(rng: np.random.Generator, ranges: TissueRanges) -> Tissues:
    """Draw the signal and texture of every tissue from `ranges`. High-contrast ranges use each range's midpoint."""

    def draw_value(low: float, high: float) -> float:
        return (low + high) / 2 if ranges.is_high_contrast else rng.uniform(low, high)

    decay_exponent = draw_value(*ranges.decay_exponent)

    def draw_solid(min_signal: float, max_signal: float, texture_sd: float, roughness_mm: float = 0.5) -> Tissue:
        signal = draw_value(min_signal, max_signal) ** decay_exponent
        return Tissue(signal, texture_sd * draw_value(0.4, 1.6), draw_value(1.8, 5.0), roughness_mm)

    def draw_fluid(min_signal: float, max_signal: float) -> Tissue:
        return Tissue(draw_value(min_signal, max_signal), draw_value(0.01, 0.06), 6.0, 0.3)

    muscle = draw_solid(0.32, 0.66, 0.22, 0.7)
    brain = draw_solid(0.55, 1.0, 0.07)
    muscle = muscle._replace(septa_contrast=draw_value(0, 0.75))
    is_fat_suppressed = draw_value(0, 1) < 0.9
    skin_signal = muscle.signal * (draw_value(0.12, 0.75) if is_fat_suppressed else draw_value(0.9, 1.6))
    tissues = Tissues(
        ranges,
        skin=Tissue(skin_signal, draw_value(0.1, 0.35), draw_value(4, 9), draw_value(0.3, 0.9)),
        muscle=muscle,
        bone=Tissue(muscle.signal * draw_value(0.08, 0.55), 0.35, 2.5, 0.5),
        cartilage=Tissue(min(muscle.signal * draw_value(0.9, 1.9), 0.95), 0.15, 3.0, 0.9, 0.3),
        brain=brain,
        csf=draw_fluid(brain.signal * 0.95, min(brain.signal * 1.35, 1.15)),
        eye=draw_fluid(0.45, 1.15),
        lung=draw_solid(0.36, 0.85, 0.14, 0.8),
        blood=draw_solid(0.2, 0.7, 0.3, 0.8),
        liver=draw_solid(0.07, 0.4, 0.25, 1.0),
        kidney=draw_solid(0.45, 0.85, 0.18),
        bowel=draw_solid(0.35, 0.8, 0.33, 1.5),
        urine=draw_fluid(0.75, 1.15),
    )
    if ranges.is_high_contrast:
        return _increase_joint_contrast(tissues)
    return _apply_gains(tissues, draw_value(*ranges.maternal_gain), draw_value(*ranges.fluid_gain))


def _apply_gains(tissues: Tissues, maternal_gain: float, fluid_gain: float) -> Tissues:
    """Scale the fetus's fluids by `fluid_gain`, and store both gains for the maternal anatomy."""
    csf, eye, urine = (
        fluid._replace(signal=fluid_gain * fluid.signal) for fluid in (tissues.csf, tissues.eye, tissues.urine)
    )
    return replace(tissues, csf=csf, eye=eye, urine=urine, maternal_gain=maternal_gain, fluid_gain=fluid_gain)


def _increase_joint_contrast(tissues: Tissues) -> Tissues:
    """Make muscle uniform, bone dark and cartilage bright."""
    return replace(
        tissues,
        muscle=tissues.muscle._replace(texture_sd=0.08, septa_contrast=0.0),
        bone=tissues.bone._replace(signal=0.05),
        cartilage=tissues.cartilage._replace(signal=0.95),
    )
