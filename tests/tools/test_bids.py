"""The BIDS workflow on a simulated data set: derivatives, the motion-corrected series and the cohort table."""

import csv
import json

import nibabel
import numpy as np
import pytest
import SimpleITK
from bids import BIDSLayout
from scipy.spatial.transform import Rotation

from fetaltrack.proto import Refused
from fetaltrack.proto.keypoints import BRAIN, EYES
from fetaltrack.proto.transforms import LPS_FROM_RAS, compute_lps_from_head, transform_points
from fetaltrack.tools import api
from fetaltrack.tools.io.nifti.bids_dataset import list_bids_runs
from fetaltrack.tools.simulation.series import AcquisitionProtocol, SimulatedSeries, write_series
from fetaltrack.tracker.image.image import Image

VOLUME_COUNT = 12
TR_S = 2.5
VOXEL_VOLUME_ML = 0.027
WEEKS_BY_SUBJECT = {"01": 28, "02": 31}
DATASET_DESCRIPTION = json.dumps({"Name": "simulated", "BIDSVersion": "1.10.0"})


def get_bold_path(dataset, subject):
    return dataset / f"sub-{subject}/func/sub-{subject}_task-rest_bold.nii"


def get_derivative_path(dataset, subject, suffix):
    return dataset / f"derivatives/fetaltrack/sub-{subject}/func/sub-{subject}_task-rest_{suffix}"


def read_true_keypoints_mm(dataset, subject):
    """Return the (volumes, 16, 3) keypoints that the simulator used."""
    return np.loadtxt(dataset.parent / f"{subject}.csv", delimiter=",", skiprows=1)[:, 1:].reshape(-1, 16, 3)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, fetaltrack):
    """Return the root directory of a simulated BIDS data set that has been replayed into its derivatives."""
    dataset = tmp_path_factory.mktemp("bids") / "study"
    protocol = AcquisitionProtocol((96, 88, 80))
    for subject, weeks in WEEKS_BY_SUBJECT.items():
        series = SimulatedSeries(VOLUME_COUNT, seed=int(subject), weeks=weeks, protocol=protocol)
        bold_path = get_bold_path(dataset, subject)
        bold_path.parent.mkdir(parents=True)
        write_series(series, series, bold_path, dataset.parent / f"{subject}.csv")
    (dataset / "dataset_description.json").write_text(DATASET_DESCRIPTION)
    (dataset / "task-rest_bold.json").write_text(json.dumps({"RepetitionTime": TR_S, "TaskName": "rest"}))
    (dataset / "participants.tsv").write_text("participant_id\tgestational_age\nsub-01\t28\nsub-02\t31\n")
    fetaltrack("replay", dataset, "--out", dataset / "derivatives/fetaltrack", "--export", "fmri", "--masks")
    return dataset


def test_cohort_velocities_are_within_10_percent_of_the_ground_truth(dataset, run_in_process, tmp_path):
    run_in_process("movement", dataset / "derivatives/fetaltrack", "--out", tmp_path / "cohort.csv")
    rows = csv.DictReader((tmp_path / "cohort.csv").read_text().splitlines())
    for row, (subject, weeks) in zip(rows, WEEKS_BY_SUBJECT.items(), strict=True):
        assert (row["participant_id"], float(row["ga_weeks"])) == (f"sub-{subject}", weeks)
        actual_mm_s = [float(cell or "nan") for name, cell in row.items() if name.startswith("mean_velocity")][:BRAIN]
        true_steps_mm = np.linalg.norm(np.diff(read_true_keypoints_mm(dataset, subject), axis=0), axis=2)
        expected_mm_s = true_steps_mm.mean(0)[:BRAIN] / TR_S
        assert np.nanmean(actual_mm_s) == pytest.approx(expected_mm_s[np.isfinite(actual_mm_s)].mean(), rel=0.1)
        assert 7 < float(row["head_circumference_mm"]) / weeks < 11  # growth charts give about 9.3 mm per week
    assert (tmp_path / "cohort.png").exists()


def test_pybids_indexes_the_derivatives(dataset):
    layout = BIDSLayout(dataset, derivatives=True)
    (confounds_file,) = layout.get(subject="02", desc="confounds", suffix="timeseries", extension=".tsv")
    confounds = confounds_file.get_df()
    assert confounds["time"].tolist() == [TR_S * index for index in range(VOLUME_COUNT)]
    translations_mm = np.abs(np.diff(confounds[["trans_x", "trans_y", "trans_z"]], axis=0)).sum(1)
    rotations = Rotation.from_rotvec(confounds[["rot_x", "rot_y", "rot_z"]].to_numpy(copy=True))
    expected_mm = translations_mm + 50 * np.abs((rotations[1:] * rotations[:-1].inv()).as_rotvec()).sum(1)
    is_valid = confounds["head_valid"][1:] == 1
    np.testing.assert_allclose(confounds["framewise_displacement"][1:][is_valid], expected_mm[is_valid], atol=1e-3)
    assert confounds["censor"][confounds["framewise_displacement"] > 1.5].all()
    assert confounds["censor"].any()
    (corrected_file,) = layout.get(subject="01", space="head", desc="preproc", extension=".nii.gz")
    assert corrected_file.get_metadata()["RepetitionTime"] == TR_S


@pytest.mark.parametrize("subject", WEEKS_BY_SUBJECT)
def test_the_corrected_series_is_in_head_space_and_halves_the_temporal_sd(dataset, subject):
    raw = nibabel.load(get_bold_path(dataset, subject))
    corrected = nibabel.load(get_derivative_path(dataset, subject, "space-head_desc-preproc_bold.nii.gz"))
    mask = nibabel.load(get_derivative_path(dataset, subject, "space-head_desc-brain_mask.nii.gz"))
    is_brain = mask.get_fdata() > 0
    assert corrected.shape[3] == VOLUME_COUNT
    assert 100 < is_brain.sum() * VOXEL_VOLUME_ML < 400

    lps_from_first_head = api.load(get_derivative_path(dataset, subject, "poses.jsonl")).lps_from_head[0]
    mask_in_lps = Image(is_brain.astype(np.float32), lps_from_first_head @ LPS_FROM_RAS @ mask.affine)
    is_raw_brain = mask_in_lps.resample_to_grid(LPS_FROM_RAS @ raw.affine, raw.shape[:3]).data > 0.5
    assert corrected.get_fdata()[is_brain].std(1).mean() < raw.get_fdata()[is_raw_brain].std(1).mean() / 2

    true_eyes_mm = read_true_keypoints_mm(dataset, subject)[0, EYES]
    left_eye_mm, right_eye_mm = transform_points(np.linalg.inv(lps_from_first_head), true_eyes_mm)
    assert left_eye_mm[0] > 10
    assert right_eye_mm[0] < -10
    assert max(left_eye_mm[1], right_eye_mm[1]) < -20


def test_the_itk_transforms_reproduce_the_corrected_series(dataset):
    """The match is exact only for volumes without intra-volume motion, since each volume has a single transform."""
    corrected = SimpleITK.ReadImage(get_derivative_path(dataset, "01", "space-head_desc-preproc_bold.nii.gz"))
    raw = SimpleITK.ReadImage(get_bold_path(dataset, "01"), SimpleITK.sitkFloat32)
    transform_paths = sorted(get_derivative_path(dataset, "01", "from-orig_to-head_mode-image_xfm").iterdir())
    correlations = []
    for index, path in enumerate(transform_paths):
        exported = corrected[14:34, 14:34, 14:34, index]
        transform = SimpleITK.ReadTransform(str(path))
        resampled = SimpleITK.Resample(raw[:, :, :, index], exported, transform, SimpleITK.sitkBSpline)
        intensities = [SimpleITK.GetArrayFromImage(image).ravel() for image in (exported, resampled)]
        correlations.append(np.corrcoef(intensities)[0, 1])
    assert len(correlations) == VOLUME_COUNT
    assert max(correlations) > 0.9999
    assert np.median(correlations) > 0.95


def test_body_masks_are_on_the_input_grid(dataset):
    masks = nibabel.load(get_derivative_path(dataset, "02", "desc-body_probseg.nii.gz"))
    raw = nibabel.load(get_bold_path(dataset, "02"))
    assert masks.shape == raw.shape
    assert np.allclose(masks.affine, raw.affine)
    voxel_from_lps = np.linalg.inv(LPS_FROM_RAS @ raw.affine)
    brain_voxels = transform_points(voxel_from_lps, read_true_keypoints_mm(dataset, "02")[:, BRAIN]).round().astype(int)
    probabilities = masks.get_fdata()
    assert probabilities[*brain_voxels.T, range(VOLUME_COUNT)].min() > 0.9
    assert probabilities.max() < 1.001
    assert 0.02 < probabilities.mean() < 0.2


def test_tracking_an_array_matches_replaying_its_file(dataset):
    raw = nibabel.load(get_bold_path(dataset, "01"))
    tracked = api.track(np.asarray(raw.dataobj)[..., :3], raw.affine, tr_s=TR_S, weeks=28)
    replayed = api.load(get_derivative_path(dataset, "01", "poses.jsonl"))
    np.testing.assert_allclose(tracked.keypoints_mm, replayed.keypoints_mm[:3], atol=1e-3)
    assert tracked.columns()["time_s"].tolist() == [0, 2.5, 5]
    assert replayed.weeks == 28
    true_lps_from_head = compute_lps_from_head(read_true_keypoints_mm(dataset, "01")[0])
    assert np.abs(tracked.lps_from_head[0] - true_lps_from_head).max() < 5


@pytest.mark.parametrize(
    ("shape", "affine", "expected_message"),
    [
        ((8, 8, 8), None, "affine is required"),
        ((8, 8, 8), np.eye(3), r"affine has shape \(3, 3\)"),
        ((8, 8), np.eye(4), r"images has shape \(8, 8\)"),
    ],
)
def test_track_rejects_a_malformed_array(shape, affine, expected_message):
    with pytest.raises(Refused, match=expected_message):
        api.track(np.zeros(shape), affine)


@pytest.mark.parametrize(
    ("column", "value", "units", "expected_weeks"),
    [
        ("GA", "30+2", None, 30 + 2 / 7),
        ("age", "31", "weeks", 31),
        ("age", "31", None, None),
        ("ga", "210", "days", 30),
    ],
)
def test_an_age_column_is_used_only_if_it_is_gestational(tmp_path, caplog, column, value, units, expected_weeks):
    bold_path = get_bold_path(tmp_path, "a")
    bold_path.parent.mkdir(parents=True)
    bold_path.touch()
    participants = f"participant_id\t{column}\r\nsub-b\tn/a\r\nsub-a\t{value}\r\n"
    (tmp_path / "participants.tsv").write_text(participants, "utf-8-sig")
    (tmp_path / "participants.json").write_text(json.dumps({column: {"Units": units}} if units else {}))
    (run,) = list_bids_runs(tmp_path)
    assert run.find_gestational_weeks() == (expected_weeks and pytest.approx(expected_weeks))
    assert ("is in years" in caplog.text) == (expected_weeks is None)

    # A scans table takes precedence over the participants table.
    (tmp_path / "sub-a/sub-a_scans.tsv").write_text("filename\tga_weeks\nfunc/sub-a_task-rest_bold.nii\t25\n")
    assert run.find_gestational_weeks() == 25


def test_a_dataset_cannot_be_its_own_output_directory(dataset, run_in_process):
    assert "another BIDS data set" in run_in_process("replay", dataset, "--out", dataset, "--force", status=1).stderr
    assert (dataset / "dataset_description.json").read_text() == DATASET_DESCRIPTION
