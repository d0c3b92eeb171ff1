"""Contact sheets that overlay each scan's pose on planes through the trunk, the head and each limb."""

from collections.abc import Sequence
from itertools import batched, zip_longest
from pathlib import Path

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...proto import Pose
from ...tracker.image.image import Image
from ..io.labels.landmarks import LabelledScan
from ..io.output_files import create_private_file
from ..viewer.overlay import PoseOverlay
from ..viewer.planes import PLANE_KEYPOINTS, compute_keypoint_planes, compute_sagittal_view

_SCANS_PER_SHEET = 7
_PANEL_INCHES = 2.2
_COLUMN_TITLES = ["Sagittal", *PLANE_KEYPOINTS]


def draw_contact_sheets(
    scans: Sequence[LabelledScan], poses: Sequence[Pose], stem: Path, masks: Sequence[Image] = ()
) -> None:
    """Write `stem`_1.png, `stem`_2.png and so on, with one row for each of `scans` and its element of `poses`.

    `masks` holds the logits of each scan's body mask, or is empty.
    """
    sheets = batched(zip_longest(scans, poses, masks), _SCANS_PER_SHEET, strict=False)
    for sheet_number, sheet in enumerate(sheets, 1):
        # Math parsing is disabled so that a `$` in a file name is drawn as text.
        with style.context(["dark_background", {"text.parse_math": False}]):
            size_inches = _PANEL_INCHES * len(_COLUMN_TITLES), _PANEL_INCHES * len(sheet) + 0.3
            figure = Figure(size_inches, layout="constrained")
            rows = figure.subplots(
                len(sheet), len(_COLUMN_TITLES), squeeze=False, subplot_kw={"xticks": [], "yticks": []}
            )
            for axes, title in zip(rows[0], _COLUMN_TITLES, strict=True):
                axes.set_title(title)
            for row, (scan, pose, mask_logits) in zip(rows, sheet, strict=True):
                _draw_row(row, scan, pose, mask_logits)
            figure.savefig(create_private_file(Path(f"{stem}_{sheet_number}.png")), dpi=85)


def _draw_row(row: Sequence[Axes], scan: LabelledScan, pose: Pose, mask_logits: Image | None) -> None:
    row[0].set_ylabel(f"{scan.volume.series[-24:]}\nvolume {scan.volume.index}, {pose.status}")
    if pose.status == "lost":
        return
    overlay = PoseOverlay(scan.volume, pose, scan.keypoints_mm, mask_logits)
    overlay.draw_plane(row[0], compute_sagittal_view(pose), 300)
    for axes, plane in zip(row[1:], compute_keypoint_planes(pose), strict=True):
        overlay.draw_plane(axes, plane.lps_from_plane, 150, depth_mm=6)
