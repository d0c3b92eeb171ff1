"""A fetus's organs and bones as geometric primitives, positioned by its keypoints.

Literal positions and radii are in millimetres at 30 weeks, in the LPS frame of the head or of the trunk.
"""

from itertools import pairwise

import numpy as np

from ...proto.keypoints import ARMS, BLADDER, BRAIN, EYES, HIPS, LEGS, SHOULDERS
from ...proto.transforms import compute_lps_from_head, compute_lps_from_trunk, make_affine
from ...tracker.body.growth import compute_growth_scales, estimate_head_scale
from ...tracker.image.image import Image
from .brain_atlas import BrainAtlas, BrainCoverings, TexturedBrain
from .limbs import LimbBuilder
from .shapes import ShapeList, Tissue
from .tissues import Tissues

Vector = tuple[float, float, float]

_SIDE_SIGNS = (1, -1)
"""Sign of the x coordinate on the fetus's left and right."""
_TRUNK_LENGTH_MM = 121
"""Distance from the midpoint of the hips to the midpoint of the shoulders."""
_BRAIN_LOBES: list[tuple[Vector, Vector]] = [
    ((0, -2, 4), (35, 44, 27)),
    ((0, 13, -3), (33, 31, 26)),
    ((0, 17, -24), (23, 17, 14)),
    *(((21 * side, -3, -13), (15, 22, 14)) for side in _SIDE_SIGNS),
]
"""Centre and radii of each ellipsoid of a brain that has no atlas."""
_TRUNK_SECTIONS: list[tuple[Vector, Vector]] = [
    ((0, 8, 7), (34, 30, 30)),
    ((0, 0, 36), (39, 39, 38)),
    ((0, -3, 62), (42, 43, 40)),
    ((0, 0, 90), (39, 38, 34)),
    ((0, 6, 114), (35, 29, 23)),
]
"""Centre and radii of each ellipsoid of the trunk wall, from the pelvis to the shoulders."""


class Fetus:
    """The anatomy of one fetus in one pose. The same seed gives the same individual in any pose."""

    def __init__(
        self, keypoints_mm: np.ndarray, weeks: float, tissues: Tissues, seed: int, atlas: BrainAtlas | None = None
    ) -> None:
        """Build the anatomy around `keypoints_mm` (16, 3) in LPS. If `atlas` is None, the brain is ellipsoids."""
        self._rng = rng = np.random.default_rng(seed)
        self.shapes = ShapeList(rng)
        self._atlas = atlas
        self._atlas_brain: TexturedBrain | None = None
        self._intracranial_shapes = ShapeList(np.random.default_rng(0))
        self._keypoints_mm = keypoints_mm
        self._tissues = tissues
        self._girth_scale = compute_growth_scales(weeks).girth * rng.uniform(*tissues.ranges.girth_factor)
        self._skin_thickness_mm = np.interp(weeks, [20, 30, 38], [1.2, 2.6, 4.5]) * rng.uniform(0.7, 1.35)

        self._head_axes = compute_lps_from_head(keypoints_mm)[:3, :3]
        self._head_scales = estimate_head_scale(keypoints_mm) * rng.normal(1, [0.05, 0.035, 0.05])
        self._lps_from_scaled_head = make_affine(self._head_axes * self._head_scales, keypoints_mm[BRAIN])

        self._trunk_axes = compute_lps_from_trunk(keypoints_mm)[:3, :3]
        self._pelvis_mm = keypoints_mm[HIPS].mean(0)
        trunk_length_mm = np.linalg.norm(keypoints_mm[SHOULDERS].mean(0) - self._pelvis_mm)
        self._trunk_scales = np.array([self._girth_scale, self._girth_scale, trunk_length_mm / _TRUNK_LENGTH_MM])
        self._spine_curvature_mm = rng.normal([0, 11, 0], [5, 5.5, 0])

        self._add_trunk_wall()
        self._add_trunk_organs()
        self._add_head()
        self._add_spine()
        limbs = LimbBuilder(self.shapes, tissues, self._girth_scale, self._skin_thickness_mm, rng)
        posterior = self._trunk_axes[:, 1]
        for leg in LEGS:
            limbs.add_leg(keypoints_mm[list(leg)], posterior)
        for arm in ARMS:
            limbs.add_arm(keypoints_mm[list(arm)], posterior)
        self._add_bladder()

    def render_into(self, image: Image, occupancy: np.ndarray, voxel_mm: np.ndarray) -> None:
        """Composite the fetus into `image` in place. See `ShapeList.render_into` for `occupancy` and `voxel_mm`."""
        below_brain, above_brain = slice(self._brain_layer_index), slice(self._brain_layer_index, None)
        self.shapes.render_into(image.data, occupancy, image.lps_from_voxel, voxel_mm, below_brain)
        if self._atlas_brain:
            self._atlas_brain.render_into(image, occupancy, self._lps_from_scaled_head)
        self.shapes.render_into(image.data, occupancy, image.lps_from_voxel, voxel_mm, above_brain)

    def compute_brain_mask(self, grid: Image) -> np.ndarray:
        """Return the intracranial fraction of each voxel of `grid`, (ni, nj, nk)."""
        if self._atlas_brain:
            return self._atlas_brain.compute_mask(self._lps_from_scaled_head, grid)
        mask = np.zeros_like(grid.data)
        self._intracranial_shapes.render_into(np.zeros_like(mask), mask, grid.lps_from_voxel, grid.voxel_mm)
        return mask

    def _map_trunk_point(self, x: float, y: float, z: float) -> np.ndarray:
        """Map a point to LPS from the trunk's frame, whose origin is between the hips, bending it with the spine."""
        bend_mm = self._spine_curvature_mm * np.sin(np.pi * min(max(z / _TRUNK_LENGTH_MM, 0), 1))
        return self._pelvis_mm + self._trunk_axes @ (((x, y, z) + bend_mm) * self._trunk_scales)

    def _map_head_point(self, x: float, y: float, z: float) -> np.ndarray:
        """Map a point to LPS from the head's frame, whose origin is the centre of the brain."""
        return self._keypoints_mm[BRAIN] + self._head_axes @ ((x, y, z) * self._head_scales)

    def _add_organ(self, centre: Vector, radii: Vector, tissue: Tissue) -> None:
        """Add an ellipsoid in the trunk's frame, with a random perturbation of `centre` and `radii`."""
        centre_mm = self._map_trunk_point(*self._rng.normal(centre, 2.0))
        radii_mm = radii * self._trunk_scales * self._rng.uniform(0.82, 1.15, 3)
        self.shapes.add_ellipsoid(centre_mm, self._trunk_axes, radii_mm, tissue)

    def _add_head_ellipsoid(self, centre: Vector, radii: Vector, tissue: Tissue, dilation_mm: float = 0.0) -> None:
        """Add an ellipsoid in the head's frame. `dilation_mm` is added to `radii` after they are scaled."""
        radii_mm = radii * self._head_scales * self._rng.normal(1, 0.02, 3) + dilation_mm
        self.shapes.add_ellipsoid(self._map_head_point(*centre), self._head_axes, radii_mm, tissue)

    def _add_head_capsule(
        self, start: Vector, end: Vector, start_radius_mm: float, end_radius_mm: float, tissue: Tissue
    ) -> None:
        """Add a capsule whose ends are given in the head's frame. The radii are not scaled."""
        start_mm, end_mm = self._map_head_point(*start), self._map_head_point(*end)
        self.shapes.add_capsule(start_mm, end_mm, start_radius_mm, end_radius_mm, tissue)

    def _add_trunk_wall(self) -> None:
        """Add the trunk, the shoulder and pelvic girdles and the neck: first as skin, then eroded as muscle."""
        for tissue, erosion_mm in (self._tissues.skin, 0.0), (self._tissues.muscle, self._skin_thickness_mm):
            for centre, radii in _TRUNK_SECTIONS:
                radii_mm = np.array(radii) * self._trunk_scales - erosion_mm
                self.shapes.add_ellipsoid(self._map_trunk_point(*centre), self._trunk_axes, radii_mm, tissue)
            for joint_pair, radius in (SHOULDERS, 15), (HIPS, 21):
                left_mm, right_mm = self._keypoints_mm[joint_pair]
                radius_mm = radius * self._girth_scale - erosion_mm
                self.shapes.add_capsule(left_mm, right_mm, radius_mm, radius_mm, tissue)
            neck_base_mm, neck_top_mm = self._map_trunk_point(0, 6, 120), self._map_head_point(0, 6, -38)
            neck_radius_mm = 21 * self._girth_scale - erosion_mm
            self.shapes.add_capsule(neck_base_mm, neck_top_mm, neck_radius_mm, neck_radius_mm, tissue)

    def _add_trunk_organs(self) -> None:
        rng = self._rng
        tissues = self._tissues
        self._add_organ((0, -5, 36), (30, 25, 22), tissues.bowel)
        for _ in range(rng.integers(2, 7)):  # bowel loops
            start = rng.normal((0, -5, 36), (13, 9, 9))
            start_mm, end_mm = self._map_trunk_point(*start), self._map_trunk_point(*rng.normal(start, 12))
            radius_mm = self._girth_scale * rng.uniform(2.5, 6.5)
            self.shapes.add_capsule(start_mm, end_mm, radius_mm, radius_mm, Tissue(rng.uniform(0.1, 0.95)))
        for side in _SIDE_SIGNS:
            self._add_organ((17 * side, 8, 95), (15, 20, 23), tissues.lung)
            self._add_organ((18 * side, 16, 48), (9, 10, 17), tissues.kidney)
        self._add_organ((-9, -8, 67), (28, 30, 20), tissues.liver)
        self._add_organ((12, -15, 69), (23, 21, 14), tissues.liver)
        self._add_organ((4, -12, 95), (17, 16, 15), tissues.blood)  # heart
        self._add_organ((0, -11, 113), (11, 7, 8), tissues.kidney)  # thymus
        stomach_scale = rng.uniform(0.4, 1.2)
        self._add_organ((18, 2, 67), (10 * stomach_scale, 15 * stomach_scale, 11 * stomach_scale), tissues.urine)
        gallbladder = tissues.urine._replace(signal=rng.uniform(0.3, 1.0))
        self._add_organ((-11, -20, 53), (3.5, 8, 4), gallbladder)
        for side in _SIDE_SIGNS:
            self._add_organ((21 * side, 13, 15), (3.5, 11, 11), tissues.bone)  # ilium
            self._add_organ((27 * side, 19, 110), (9, 2.5, 12), tissues.bone)  # scapula

    def _add_bladder(self) -> None:
        radius_mm = self._girth_scale * self._rng.uniform(4.5, 14)
        radii_mm = radius_mm * self._rng.uniform((0.85, 0.8, 0.95), (1.1, 1.05, 1.3))
        for tissue, wall_mm in (self._tissues.muscle, 1.5), (self._tissues.urine, 0.0):
            self.shapes.add_ellipsoid(self._keypoints_mm[BLADDER], self._trunk_axes, radii_mm + wall_mm, tissue)

    def _add_spine(self) -> None:
        """Add the vertebral bodies, the vertebral arches, the spinal cord and the brain stem."""
        tissues = self._tissues
        canal_mm = [self._map_trunk_point(0, y, z) for y, z in ((22, -3), (27, 25), (28, 60), (27, 95), (19, 124))]
        canal_mm.append(self._map_head_point(0, 10, -42))
        anterior_offset_mm = -6.5 * self._girth_scale * self._trunk_axes[:, 1]
        vertebral_body = tissues.bone._replace(signal=0.65 * tissues.muscle.signal, texture_sd=0.5)
        for offset_mm, radius, tissue in (
            (anterior_offset_mm, 5.0, vertebral_body),
            (0.0, 6.5, tissues.bone),
            (0.0, self._rng.uniform(2.6, 4.6), tissues.brain),
        ):
            radius_mm = radius * self._girth_scale
            for start_mm, end_mm in pairwise(canal_mm):
                self.shapes.add_capsule(start_mm + offset_mm, end_mm + offset_mm, radius_mm, radius_mm, tissue)
        stem_scale = self._head_scales[0]
        stem_top_mm = self._map_head_point(0, 3, -16)
        self.shapes.add_capsule(canal_mm[-1], stem_top_mm, 5 * stem_scale, 9 * stem_scale, tissues.brain)

    def _add_head(self) -> None:
        rng = self._rng
        tissues = self._tissues
        face = tissues.muscle._replace(signal=tissues.muscle.signal * rng.uniform(0.55, 1.05), texture_sd=0.35)
        skull_mm = rng.uniform(1.8, 4.2)
        for tissue, dilation_mm in (tissues.skin, 0.0), (face, -self._skin_thickness_mm):
            self._add_head_ellipsoid((0, -23, -35), (30, 27, 25), tissue, dilation_mm)  # cheeks
            self._add_head_ellipsoid((0, -36, -50), (15, 13, 11), tissue, dilation_mm)  # chin
            self._add_head_ellipsoid((0, -48, -33), (7, 7, 9), tissue, dilation_mm)  # nose
        scalp = tissues.muscle._replace(signal=rng.uniform(0.2, 0.75))
        scalp_mm = self._skin_thickness_mm * rng.uniform(0.2, 1)
        if not self._atlas:
            self._add_head_ellipsoid((0, 0, -3), (36, 45, 34), scalp, skull_mm + scalp_mm)
        self._add_head_ellipsoid((0, -16, -22), (27, 27, 9), tissues.bone)  # skull base
        for side in _SIDE_SIGNS:
            self._add_head_capsule((22 * side, -10, -42), (3 * side, -41, -53), 3.5, 3.5, tissues.bone)  # mandible
        self._add_head_ellipsoid((0, -25, -43), (10, 15, 7), tissues.cartilage)  # tongue
        self._add_head_ellipsoid((0, -34, -26), (4, 12, 7), tissues.cartilage)  # nasal septum
        pharynx = tissues.csf._replace(signal=rng.uniform(0.3, 1.0))
        self._add_head_ellipsoid((0, -9, -44), (5, 4, 12), pharynx)
        # An atlas brain is rendered after the primitives added so far, and before the rest.
        self._brain_layer_index = len(self.shapes)
        if self._atlas:
            self._atlas_brain = self._atlas.draw_brain(tissues, BrainCoverings(skull_mm, scalp_mm, scalp.signal), rng)
        else:
            self._add_ellipsoid_brain(skull_mm)
        self._add_intracranial_structures()
        self._add_eyes()

    def _add_ellipsoid_brain(self, skull_mm: float) -> None:
        """Add nested layers of skull, cerebrospinal fluid and brain, and record the intracranial space."""
        tissues = self._tissues
        for tissue, dilation_mm in (tissues.bone, skull_mm), (tissues.csf, 0.0):
            for centre, radii in _BRAIN_LOBES:
                self._add_head_ellipsoid(centre, radii, tissue, dilation_mm)
        csf_mm = self._rng.uniform(0.5, 4)
        for centre, radii in _BRAIN_LOBES:
            self._add_head_ellipsoid(centre, radii, tissues.brain._replace(roughness_mm=1.0), -csf_mm)
        for centre, radii in _BRAIN_LOBES:
            centre_mm, radii_mm = self._map_head_point(*centre), radii * self._head_scales
            self._intracranial_shapes.add_ellipsoid(centre_mm, self._head_axes, radii_mm, tissues.csf)

    def _add_intracranial_structures(self) -> None:
        rng = self._rng
        tissues = self._tissues
        vein = tissues.brain._replace(signal=tissues.brain.signal * rng.uniform(0.4, 0.95), texture_sd=0.25)
        deep_grey_matter = tissues.brain._replace(signal=0.9 * tissues.brain.signal)
        self._add_head_ellipsoid((0, 2, 12), (0.6, 40, 19), vein)  # falx
        self._add_head_ellipsoid((0, -2, -5), (15, 13, 9), deep_grey_matter)
        self._add_head_capsule((0, 2, -1), (0, 38, -14), 1.8, 1.3, vein)  # straight sinus
        for side in _SIDE_SIGNS:
            if not self._atlas_brain:
                self._add_head_ellipsoid((13 * side, 10, 3), (rng.uniform(2, 6), 20, 5), tissues.csf)  # ventricle
            self._add_head_capsule((8 * side, 0, 3), (19 * side, 16, -5), 1.6, 2.2, vein)  # choroid plexus
            self._add_head_capsule((8 * side, -6, -27), (28 * side, 11, -28), 4, 4, tissues.bone)  # petrous bone

    def _add_eyes(self) -> None:
        rng = self._rng
        tissues = self._tissues
        radius_mm = self._head_scales.mean() * rng.uniform(6, 7.8)
        for eye_mm in self._keypoints_mm[EYES]:
            orbit_radius_mm = radius_mm + rng.uniform(1.5, 3)
            self.shapes.add_ellipsoid(eye_mm, self._head_axes, np.full(3, orbit_radius_mm), tissues.bone)
            self.shapes.add_ellipsoid(eye_mm, self._head_axes, np.full(3, radius_mm), tissues.eye)
            lens_mm = eye_mm - 0.6 * radius_mm * self._head_axes[:, 1]
            self.shapes.add_ellipsoid(lens_mm, self._head_axes, np.array([2.2, 1.2, 2.2]), tissues.muscle)
