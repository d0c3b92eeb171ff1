"""The figure of `fetaltrack demo`: the acquired stacks, the last pose and the slice errors over time."""

from pathlib import Path

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from ....proto import Pose, Smpl, Volume
from ....proto.transforms import normalize_vectors, transform_points
from ....tracker.body.model import BodyModel
from ...viewer.overlay import PoseOverlay
from ...viewer.planes import compute_keypoint_planes, compute_sagittal_view
from .closed_loop import STRATEGIES
from .haste import MATRIX_SIZE, PIXEL_MM
from .stacks import StackComparison

# Widths of the panels that show the body and the head.
_BODY_PANEL_WIDTH_MM = 310
_HEAD_PANEL_WIDTH_MM = 150
# Offset of a stack's sagittal reformat from the midline, chosen so that it passes through an eye.
_REFORMAT_OFFSET_PIXELS = 10
# Matplotlib line style for each of `STRATEGIES`.
_LINE_STYLES = "C3-", "C0-", "w:"
# Colour of the surface mesh, and the direction to its light source in view coordinates.
_MESH_RGB = np.array([1.0, 0.8, 0.68])
_LIGHT_DIRECTION = normalize_vectors(np.array([-0.4, 0.5, 0.75]))


def draw_demo_figure(volume: Volume, pose: Pose, stack_errors: np.ndarray, stacks: StackComparison, path: Path) -> None:
    """Save a figure of `stacks`, of `pose` over `volume`, and of `stack_errors` to the image file `path`.

    `stack_errors` (navigators, 3, 3) holds the `NavigatorResult.stack_errors` of each navigator.
    """
    with style.context("dark_background"):
        figure = Figure((13, 6.6), layout="constrained")
        top_row, bottom_row = figure.subfigures(2, squeeze=False, height_ratios=[3, 3.6]).flat
        for stack_axes, strategy in zip(top_row.subplots(1, len(stacks.by_strategy)), stacks.by_strategy, strict=True):
            _draw_stack(stack_axes, stacks, strategy)
        panels = bottom_row.subplot_mosaic(
            [["skeleton", "head", "mesh", "mm"], ["skeleton", "head", "mesh", "degrees"]], width_ratios=[1, 1, 1, 1.05]
        )
        _draw_pose(volume, pose, panels["skeleton"], panels["head"], panels["mesh"])
        for column, unit in enumerate(["mm", "degrees"]):
            for errors, strategy, line_style in zip(
                stack_errors[:, :, column].T, STRATEGIES, _LINE_STYLES, strict=True
            ):
                panels[unit].plot(errors, line_style, label=strategy)
            panels[unit].set(ylabel=unit, ylim=(0, None))
        panels["mm"].set(title="Slice error relative to the head", xticklabels=[])
        panels["degrees"].set(xlabel="navigator")
        handles, labels = panels["degrees"].get_legend_handles_labels()
        bottom_row.legend(handles, labels, loc="outside lower right", ncols=3, frameon=False)
        figure.savefig(path, dpi=100)


def _draw_stack(axes: Axes, stacks: StackComparison, strategy: str) -> None:
    """Draw a sagittal reformat of the stack of `strategy`. Each slice is one row, so misalignment shows as a step."""
    best_by_number = stacks.by_strategy[strategy].best_by_number
    plan = stacks.plan
    reformat = np.zeros((plan.count, MATRIX_SIZE))
    for row, number in enumerate(np.argsort(plan.slice_offsets_mm).tolist()):
        if number in best_by_number:
            reformat[row] = best_by_number[number].pixels[MATRIX_SIZE // 2 + _REFORMAT_OFFSET_PIXELS]
    white_level = np.percentile([acquired.pixels for acquired in stacks.by_strategy["uncorrected"].acquired], 97)
    aspect = plan.thickness_mm / PIXEL_MM
    axes.imshow(reformat, "gray", vmin=0, vmax=white_level, origin="lower", aspect=aspect, interpolation="nearest")
    axes.set(title=f"Stack, {strategy}", xticks=[], yticks=[])
    axes.set_xlabel(f"{stacks.compute_scores(strategy)['slices_in_place']:.0%} of slices within tolerance")


def _draw_pose(volume: Volume, pose: Pose, skeleton_axes: Axes, head_axes: Axes, mesh_axes: Axes) -> None:
    """Draw the skeleton of `pose` over `volume`, the plane through its head keypoints, and its surface mesh."""
    if pose.smpl is None:
        skeleton_axes.set_title("No fetus was detected")
        return
    overlay = PoseOverlay(volume, pose)
    lps_from_sagittal = compute_sagittal_view(pose)
    overlay.draw_plane(skeleton_axes, lps_from_sagittal, _BODY_PANEL_WIDTH_MM)
    skeleton_axes.set_title("Skeleton: left amber, right blue")
    overlay.draw_plane(head_axes, compute_keypoint_planes(pose)[0].lps_from_plane, _HEAD_PANEL_WIDTH_MM, depth_mm=1)
    head_axes.set_title("Plane of the brain and eyes")
    _draw_mesh(mesh_axes, pose.smpl, lps_from_sagittal)
    mesh_axes.set_title("Fitted SMPL body")


def _draw_mesh(axes: Axes, smpl: Smpl, lps_from_plane: np.ndarray) -> None:
    """Draw the surface mesh of `smpl` with diffuse shading, projected onto the plane `lps_from_plane` (4, 4)."""
    model = BodyModel.load()
    triangles = transform_points(np.linalg.inv(lps_from_plane), 1000 * model.vertices(smpl))[model.f]
    triangles = triangles[np.argsort(triangles[..., 2].mean(1))]  # back to front
    normals = normalize_vectors(np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]))
    brightness = 0.25 + 0.75 * np.clip(normals @ _LIGHT_DIRECTION, 0, 1)
    colours = brightness[:, None] * _MESH_RGB
    polygons = PolyCollection(list(triangles[..., :2]), facecolors=colours, edgecolors=colours, linewidths=0.3)
    axes.add_collection(polygons)
    limits_mm = -_BODY_PANEL_WIDTH_MM / 2, _BODY_PANEL_WIDTH_MM / 2
    axes.set(xlim=limits_mm, ylim=limits_mm, aspect=1, xticks=[], yticks=[])
