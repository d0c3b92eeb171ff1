"""The round trip of keypoint corrections through 3D Slicer's point lists."""

import json
from contextlib import contextmanager

import numpy as np
import pytest

from fetaltrack.proto import KEYPOINTS, Refused
from fetaltrack.proto.keypoints import ANKLE_L, BRAIN, KNEE_L, KNEE_R
from fetaltrack.tools.io.labels.datasets import read_labelled_scans
from fetaltrack.tools.io.labels.markups import read_corrections, write_markups


@contextmanager
def edit_markups(path):
    """Yield the point list in `path` and its control points by label, then save the changes."""
    document = json.loads(path.read_text())
    point_list = document["markups"][0]
    yield point_list, {point["label"]: point for point in point_list["controlPoints"]}
    path.write_text(json.dumps(document))


def test_corrections_to_a_frame_of_an_unlabelled_series_are_read_back(scanner, run_in_process, tmp_path):
    scanner.write_nifti(tmp_path / "a.nii", volume_count=3)
    labels_path = tmp_path / "out/labels.csv"
    label_arguments = "label", tmp_path / "a.nii", "--frames", 2, "--out", labels_path
    run_in_process(*label_arguments)
    (original,) = read_labelled_scans(tmp_path, labels_path)
    assert original.volume.index == 2
    assert original.model_labelled[[BRAIN, KNEE_L, KNEE_R]].all()

    with edit_markups(tmp_path / "out/labels_markups/001_a_frame-2.mrk.json") as (point_list, points):
        points["knee_l"]["position"][0] += 6
        point_list["controlPoints"].remove(points["knee_r"])

    (corrected,) = read_labelled_scans(tmp_path, labels_path)
    shifts_mm = corrected.keypoints_mm - original.keypoints_mm
    np.testing.assert_allclose(shifts_mm[[KNEE_L, BRAIN]], [[6, 0, 0], [0, 0, 0]], atol=0.05)
    assert np.isnan(corrected.keypoints_mm[KNEE_R]).all()
    assert corrected.model_labelled[[KNEE_L, BRAIN]].tolist() == [False, True]
    assert "may hold corrections" in run_in_process(*label_arguments, "--force", status=1).stderr


def test_only_changed_points_are_corrections(tmp_path):
    path = tmp_path / "a.mrk.json"
    points_mm = np.arange(48.0).reshape(16, 3)
    points_mm[[ANKLE_L, BRAIN]] = np.nan
    write_markups(path, points_mm, np.arange(16) % 2 == 0)
    assert read_corrections(path) == {}

    with edit_markups(path) as (point_list, points):
        point_list["coordinateSystem"] = "RAS"  # A change of coordinate system alone is not a correction.
        for point in point_list["controlPoints"]:
            point["position"] = (np.array(point.get("position", [0] * 3)) * [-1, -1, 1]).tolist()
        points["brain"] |= {"position": [1, 2, 3], "positionStatus": "defined"}
        points["knee_l"]["positionStatus"] = "undefined"
    np.testing.assert_equal(read_corrections(path), {BRAIN: [-1, -2, 3], KNEE_L: [np.nan] * 3})

    with edit_markups(path) as (_, points):
        points[KEYPOINTS[4]]["label"] = "F-1"
    with pytest.raises(Refused, match="the point 'f-1'"):
        read_corrections(path)
