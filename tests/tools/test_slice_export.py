"""The rows and directories of the slice export across stacks, references and series."""

import csv
from contextlib import closing
from dataclasses import replace

import nibabel
import numpy as np

from fetaltrack.proto import Pose, SliceImage
from fetaltrack.proto.stack import SliceAcquisition, StackProgress
from fetaltrack.tools.analysis.exports.frame_spool import FrameSpool
from fetaltrack.tools.analysis.exports.slices import SliceExport

IMAGE = SliceImage("haste", 0, np.zeros((4, 3)), np.ones(2), navigator_index=0)
ACQUISITION = SliceAcquisition(
    0, 0, 0, np.eye(4), np.eye(4), 0, 0, 1, True, thickness_mm=3, reference_index=0, slice_from_voxel=np.eye(4)
)


def test_each_slice_has_one_row_and_each_coordinate_frame_its_own_directory(tmp_path):
    # Each entry has the index of a pose, and the fields of the slice that it scores.
    events = [
        (1, {"serial": 0, "stack_name": "axial"}),
        (2, {"serial": 1, "stack_name": "axial"}),
        (3, {"serial": 1, "stack_name": "axial", "accepted": False}),  # a late rejection
        (4, {"serial": 2, "stack_name": "=new plan", "stack_serial": 1}),
        (5, {"serial": 3, "stack_name": "new reference", "stack_serial": 2, "reference_index": 4}),
        (1, {"serial": 0, "stack_name": "new series"}),
    ]
    (tmp_path / "a_nesvor").mkdir()
    for name in "9.nii.gz", "notes.txt":  # from an earlier export, and from the user
        (tmp_path / "a_nesvor" / name).touch()
    with closing(FrameSpool(tmp_path)) as spool:
        export = SliceExport(spool)
        for number, (index, fields) in enumerate(events):
            export.add_image(replace(IMAGE, data=IMAGE.data + number))  # the name and the index are reused
            landed = (replace(ACQUISITION, image_series="haste", image_index=0, **fields),)
            export.add_pose(Pose("a", index, "tracking", {}, {}, stack=StackProgress(2, 0, 0, "wait", landed)))
        for paths, write_files in export.plan_writes(lambda suffix: tmp_path / f"a{suffix}"):
            write_files(*paths)
    rows = list(csv.DictReader((tmp_path / "a_slices.csv").read_text().splitlines()))
    assert [(row["stack_name"], row["nesvor_file"], row["niftymic_file"]) for row in rows] == [
        ("axial", "a_nesvor/0.nii.gz", "a_niftymic/stack0_slice0.tfm"),
        ("axial", "", ""),
        ("'=new plan", "a_nesvor/1.nii.gz", "a_niftymic/stack1_slice0.tfm"),
        ("new reference", "a_frame2_nesvor/0.nii.gz", "a_frame2_niftymic/stack0_slice0.tfm"),
        ("new series", "a_frame3_nesvor/0.nii.gz", "a_frame3_niftymic/stack0_slice0.tfm"),
    ]
    paths = [tmp_path / row["nesvor_file"] for row in rows if row["nesvor_file"]]
    assert [nibabel.load(path).get_fdata().max() for path in paths] == [0, 3, 4, 5]
    assert {path.name for path in tmp_path.glob("a_nesvor/*")} == {"0.nii.gz", "1.nii.gz", "notes.txt"}
