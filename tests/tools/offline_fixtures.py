"""Small NIfTI files and BIDS data sets, and a stub tracker for the tests whose subject is not the networks."""

import csv
import json
from dataclasses import replace
from functools import cache

import nibabel
import numpy as np
from scipy.ndimage import gaussian_filter

from fetaltrack.proto import KEYPOINTS, Part, Pose
from fetaltrack.proto.keypoints import BRAIN
from fetaltrack.proto.pose import HeadMotion
from fetaltrack.proto.transforms import make_affine
from fetaltrack.tracker import TrackingResult
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.sample import load_sample_volume

RAS_FROM_VOXEL = np.diag([6.0, 6, 6, 1])
SHAPE = 20, 21, 22


@cache
def get_centred_keypoints_mm():
    _, keypoints_mm = load_sample_volume()
    return keypoints_mm.astype(float) - keypoints_mm[BRAIN]


def build_pose(index, lps_from_head, series="a", **fields):
    """Return a pose with the head at `lps_from_head`, or a lost pose if that is None."""
    if lps_from_head is None:
        return Pose(series, index, "lost", dict.fromkeys(KEYPOINTS), dict.fromkeys(KEYPOINTS, 0.0), **fields)
    keypoints = dict(zip(KEYPOINTS, get_centred_keypoints_mm() + lps_from_head[:3, 3], strict=True))
    fields = {"head": Part(True, lps_from_head), "head_motion": HeadMotion(0)} | fields
    return Pose(series, index, "tracking", keypoints, dict.fromkeys(KEYPOINTS, 1.0), **fields)


class StubTracker:
    """Reports a head that starts at the centre of the volume and moves 0.5 mm per index. An empty volume is lost."""

    def reset(self):
        self._first_volume = None

    def average_symmetries(self, symmetry_count):
        return self

    def apply_control(self, control):
        self.reset()

    def track_volume(self, volume):
        if self._first_volume is None or self._first_volume.series != volume.series:
            self._first_volume = volume
        first = self._first_volume
        time_s = volume.tr_s and volume.tr_s * (volume.index - first.index)
        if volume.acquired_s is not None:
            time_s = volume.acquired_s - first.acquired_s
        lps_from_head = make_affine(np.eye(3), volume.centre_mm + [0.5 * volume.index, 0, 0])
        pose = build_pose(volume.index, lps_from_head if volume.data.any() else None, volume.series)
        pose = replace(pose, time_s=time_s, tr_s=volume.tr_s, gestational_weeks=volume.gestational_weeks)
        logits = Image(np.where(volume.data > 100, 9, -9).astype(np.float32), volume.lps_from_voxel)
        return TrackingResult(replace(pose, starts_series=volume is first), logits, lambda: logits)


def create_image(volume_count=3, seed=0, tr_s=3.0, empty_volumes=()):
    """Return a NIfTI series of one smooth random texture with independent noise in each volume."""
    random = np.random.default_rng(seed)
    texture = 200 + 600 * gaussian_filter(random.normal(size=SHAPE), 1.5)
    data = (texture[..., None] + random.normal(0, 2, (*SHAPE, volume_count))).astype(np.float32)
    data[..., list(empty_volumes)] = 0
    image = nibabel.Nifti1Image(data, RAS_FROM_VOXEL)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = tr_s
    return image


def write_files(root, contents_by_name):
    """Write each NIfTI image, JSON dictionary or text under `root` at its relative path, and return `root`."""
    for name, contents in contents_by_name.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, nibabel.Nifti1Image):
            nibabel.save(contents, path)
        else:
            path.write_text(contents if isinstance(contents, str) else json.dumps(contents))
    return root


def write_dataset(root, runs, other_files=(), **image_options):
    """Write a BIDS data set with a different image for each of `runs`, such as "sub-01_ses-1_task-rest"."""
    files = {"dataset_description.json": {"Name": "test", "BIDSVersion": "1.10.0"}}
    files["task-rest_bold.json"] = {"TaskName": "rest", "RepetitionTime": 3}
    for seed, run in enumerate(runs):
        directory = "/".join(token for token in run.split("_") if token.startswith(("sub-", "ses-")))
        files[f"{directory}/func/{run}_bold.nii.gz"] = create_image(seed=seed, **image_options)
    return write_files(root, files | dict(other_files))


def read_columns(path, *names):
    """Return the cells of the columns `names` of the CSV or TSV file `path`, as one tuple or value for each row."""
    rows = csv.DictReader(path.read_text().splitlines(), delimiter="\t" if path.suffix == ".tsv" else ",")
    return [tuple(row[name] for name in names) if len(names) > 1 else row[names[0]] for row in rows]


def read_tree(root):
    """Return the contents of every file under `root` by relative path."""
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
