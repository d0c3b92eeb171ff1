"""Export of keypoints as a 3D Slicer point list, and import of the corrections that a user makes to it."""

import json
import re
from pathlib import Path

import numpy as np

from ....proto import KEYPOINTS, Refused
from ....proto.validation import get_numeric_field
from ..errors import wrap_errors
from ..output_files import write_json

_SCHEMA_URL = "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/markups-schema-v1.0.3.json#"
_AXIS_SIGNS_TO_LPS = {"LPS": [1, 1, 1], "RAS": [-1, -1, 1]}
_STATUSES_WITHOUT_POSITION = "undefined", "preview", "missing"
# A point within this distance of its exported position counts as unedited.
_EDIT_THRESHOLD_MM = 0.05


def write_markups(path: Path, keypoints_mm: np.ndarray, is_label: np.ndarray) -> None:
    """Write the (16, 3) LPS `keypoints_mm` to `path`, with the points in the (16,) mask `is_label` selected.

    Each point's description stores its exported position, so that `read_corrections` can detect an edit.
    """
    points = []
    for name, position_mm, selected in zip(KEYPOINTS, keypoints_mm.round(2).tolist(), is_label.tolist(), strict=True):
        point = {"label": name, "selected": selected, "positionStatus": "undefined"}
        if np.isfinite(position_mm).all():
            role = "label" if selected else "guess, used only if moved,"
            point |= {"position": position_mm, "positionStatus": "defined", "description": f"{role} from {position_mm}"}
        points.append(point)
    markups = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm", "controlPoints": points}
    write_json(path, {"@schema": _SCHEMA_URL, "markups": [markups]})


def read_corrections(path: Path) -> dict[int, np.ndarray]:
    """Return the edits in the point list at `path`, by keypoint index.

    A moved or added point maps to its (3,) LPS position in millimetres, and a deleted or unset point maps to NaN.
    Unedited points are omitted.
    """
    corrections = {index: np.full(3, np.nan) for index in range(len(KEYPOINTS))}
    with wrap_errors(f"{path} cannot be read as a Slicer point list"):
        (markups,) = json.loads(path.read_bytes())["markups"]
        names = [point["label"].strip().lower() for point in markups["controlPoints"]]
        for name, point in zip(names, markups["controlPoints"], strict=True):
            if name not in KEYPOINTS or names.count(name) > 1:
                raise Refused(f"the point {name!r} is not a keypoint name, or occurs twice; rename or delete it")
            exported_position = re.search(r"from\s(\[.*\])", point.get("description") or "")
            status = point.get("positionStatus", "defined")
            if status == "defined":
                axis_signs = _AXIS_SIGNS_TO_LPS[markups.get("coordinateSystem", "LPS")]
                position_mm = get_numeric_field(point, "position", (3,)) * axis_signs
                corrections[KEYPOINTS.index(name)] = position_mm
                is_unedited = (
                    exported_position
                    and np.linalg.norm(position_mm - json.loads(exported_position[1])) < _EDIT_THRESHOLD_MM
                )
            elif status in _STATUSES_WITHOUT_POSITION:
                is_unedited = not exported_position
            else:
                raise Refused(f"the point {name!r} has the unknown positionStatus {status!r}")
            if is_unedited:
                del corrections[KEYPOINTS.index(name)]
    return corrections
