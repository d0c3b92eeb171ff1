"""A fetus's arms and legs as geometric primitives. Literal lengths are in millimetres at 30 weeks."""

import numpy as np

from ...proto.transforms import build_orthonormal_basis, normalize_vectors
from .shapes import ShapeList
from .tissues import Tissues


class LimbBuilder:
    """Appends limbs to a `ShapeList`. As in real EPI, the distal segments are darker than the proximal ones."""

    def __init__(
        self,
        shapes: ShapeList,
        tissues: Tissues,
        girth_scale: float,
        skin_thickness_mm: float,
        rng: np.random.Generator,
    ) -> None:
        """Draw the properties that all four limbs have in common. `girth_scale` is relative to 30 weeks."""
        self._shapes = shapes
        self._tissues = tissues
        self._girth_scale = girth_scale
        self._skin_thickness_mm = skin_thickness_mm
        self._rng = rng
        self._distal_muscle = tissues.muscle._replace(signal=tissues.muscle.signal * rng.uniform(0.5, 1.0))
        self._extremity_scale = girth_scale * rng.uniform(0.72, 1.0)

    def add_leg(self, joints_mm: np.ndarray, posterior: np.ndarray) -> None:
        """Add a leg along `joints_mm` (3, 3): hip, knee and ankle. `posterior` (3,) is the trunk's unit y axis."""
        rng = self._rng
        scale = self._extremity_scale
        ankle_mm = joints_mm[2]
        axes = _compute_distal_axes(joints_mm, posterior)
        self._add_soft_tissue(joints_mm, np.array([21.0, 15.0, 9.0]))
        # The toes point away from the flexion side of the knee.
        toe_direction = axes[:, 0] + rng.uniform(-0.3, 0.8) * axes[:, 2] + rng.normal(0, 0.35, 3)
        foot_axes = build_orthonormal_basis(toe_direction, axes[:, 1] + rng.normal(0, 0.35, 3))
        heel_mm = ankle_mm + 6 * self._girth_scale * axes[:, 2]
        self._add_sole_or_palm(heel_mm + 14 * scale * foot_axes[:, 2], foot_axes, (12, 8.5, 30))
        tarsus = self._tissues.cartilage._replace(texture_sd=0.3)
        tarsus_radii_mm = scale * np.array([7, 6.5, 12]) * rng.uniform(0.5, 1.1)
        self._shapes.add_ellipsoid(heel_mm, foot_axes, tarsus_radii_mm, tarsus)
        for lateral in -6, 0, 6:  # metatarsals
            start_mm, end_mm = (heel_mm + foot_axes @ [lateral, 0, distal] * scale for distal in (15, 30))
            self._shapes.add_capsule(start_mm, end_mm, 1.8, 1.8, self._tissues.bone)
        self._add_bones(joints_mm, axes, 4.0, (7, 9, 5.5))

    def add_arm(self, joints_mm: np.ndarray, posterior: np.ndarray) -> None:
        """Add an arm along `joints_mm` (3, 3): shoulder, elbow and wrist. `posterior` is as in `add_leg`."""
        rng = self._rng
        scale = self._extremity_scale
        wrist_mm = joints_mm[2]
        axes = _compute_distal_axes(joints_mm, posterior)
        self._add_soft_tissue(joints_mm, np.array([14.0, 11.5, 8.0]))
        hand_axes = build_orthonormal_basis(axes[:, 2] + rng.normal(0, 0.5, 3), rng.standard_normal(3))
        self._add_sole_or_palm(wrist_mm + 12 * scale * hand_axes[:, 2], hand_axes, (13, 8, 15))
        mean_flexion_rad = rng.uniform(0, 2.6)
        finger = self._distal_muscle._replace(roughness_mm=0.8)
        for lateral in -9, -3, 3, 9:
            knuckle = np.array([lateral, 0, 23])
            flexion_rad = rng.normal(mean_flexion_rad, 0.2)
            fingertip = knuckle + 19 * np.array([lateral / 45, np.sin(flexion_rad), np.cos(flexion_rad)])
            knuckle_mm, fingertip_mm = (wrist_mm + scale * hand_axes @ point for point in (knuckle, fingertip))
            self._shapes.add_capsule(knuckle_mm, fingertip_mm, 3.4 * scale, 3 * scale, finger)
        self._add_bones(joints_mm, axes, 3.2, (7, 6, 4))

    def _add_soft_tissue(self, joints_mm: np.ndarray, joint_radii: np.ndarray) -> None:
        """Add the limb's skin and then its muscle. `joint_radii` (3,) are its radii at the three joints."""
        tissues = self._tissues
        add_capsule = self._shapes.add_capsule
        proximal_mm, middle_mm, distal_mm = joints_mm
        proximal_radius, middle_radius, distal_radius = joint_radii * self._girth_scale * self._rng.uniform(0.85, 1.12)
        calf_mm = middle_mm + 0.3 * (distal_mm - middle_mm)
        calf_radius = middle_radius * self._rng.uniform(0.82, 1.05)
        # The skin starts at 45% of the proximal segment, so that the limb's muscle is continuous with the trunk's.
        for proximal_tissue, distal_tissue, erosion_mm, start_fraction in (
            (tissues.skin, tissues.skin, 0.0, 0.45),
            (tissues.muscle, self._distal_muscle, self._skin_thickness_mm, 0.0),
        ):
            start_mm = proximal_mm + start_fraction * (middle_mm - proximal_mm)
            start_radius = proximal_radius + 0.6 * start_fraction * (middle_radius - proximal_radius) - erosion_mm
            add_capsule(start_mm, middle_mm, start_radius, middle_radius - erosion_mm, proximal_tissue)
            add_capsule(middle_mm, calf_mm, middle_radius - erosion_mm, calf_radius - erosion_mm, proximal_tissue)
            add_capsule(calf_mm, distal_mm, calf_radius - erosion_mm, distal_radius - 0.7 * erosion_mm, distal_tissue)

    def _add_sole_or_palm(self, centre_mm: np.ndarray, axes: np.ndarray, radii: tuple[float, float, float]) -> None:
        for tissue, erosion_mm in (self._tissues.skin, 0.0), (self._tissues.muscle, 0.7 * self._skin_thickness_mm):
            radii_mm = self._extremity_scale * np.array(radii) - erosion_mm
            self._shapes.add_ellipsoid(centre_mm, axes, radii_mm, tissue._replace(texture_sd=0.35, roughness_mm=1.4))

    def _add_bones(
        self, joints_mm: np.ndarray, axes: np.ndarray, shaft_radius: float, cartilage_radii: tuple[float, ...]
    ) -> None:
        """Add one proximal long bone, two distal ones, and the cartilage of each joint."""
        rng = self._rng
        tissues = self._tissues
        scale = self._girth_scale
        shaft_radius_mm = shaft_radius * (scale * rng.uniform(0.7, 1.2))
        proximal_mm, middle_mm, distal_mm = joints_mm + scale * rng.normal(0, [[2.5], [1.2], [0.8]], (3, 3))
        self._shapes.add_capsule(proximal_mm, middle_mm, shaft_radius_mm, shaft_radius_mm, tissues.bone)
        half_separation_mm = scale * rng.uniform(0, 4) * normalize_vectors(axes[:, :2] @ rng.standard_normal(2))
        for offset_mm, radius_factor in (half_separation_mm, 0.9), (-half_separation_mm, 0.7):
            radii_mm = radius_factor * shaft_radius_mm, 0.9 * radius_factor * shaft_radius_mm
            self._shapes.add_capsule(middle_mm + offset_mm, distal_mm + 0.7 * offset_mm, *radii_mm, tissues.bone)
        for joint_mm, radius in zip(joints_mm, cartilage_radii, strict=True):
            # Real cartilage is neither spherical nor centred on the labelled joint, so both are randomized.
            cartilage = tissues.cartilage._replace(signal=tissues.cartilage.signal * rng.uniform(0.75, 1.1))
            centre_mm = rng.normal(joint_mm, 1.0)
            self._shapes.add_ellipsoid(centre_mm, axes, scale * radius * rng.uniform(0.65, 1.2, 3), cartilage)


def _compute_distal_axes(joints_mm: np.ndarray, posterior: np.ndarray) -> np.ndarray:
    """Return axes (3, 3) with z along the distal segment, and x away from the middle joint's flexion side."""
    proximal_mm, middle_mm, distal_mm = joints_mm
    return build_orthonormal_basis(distal_mm - middle_mm, middle_mm - proximal_mm - 0.1 * posterior)
