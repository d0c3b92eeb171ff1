"""The ages, labels and rows of the cohort table, for BIDS data sets and directory trees."""

import numpy as np
import pytest
import scipy.io
from offline_fixtures import create_image, get_centred_keypoints_mm, read_columns, write_dataset, write_files
from vendor_fixtures import create_siemens_mosaic, write_export

from fetaltrack.proto import Refused
from fetaltrack.tools import api
from fetaltrack.tools.io.labels.datasets import read_scans_for_labelling
from fetaltrack.tools.io.nifti.bids_dataset import list_bids_runs

TWO_SESSIONS = "sub-01_ses-1_task-rest", "sub-01_ses-2_task-rest"
SESSIONS_TABLE = "sub-01/sub-01_sessions.tsv"


@pytest.fixture
def compute_cohort(run_with_stub, tmp_path):
    """Return a function that runs `movement`, and returns the cells of `columns` and the error output."""

    def run_movement(*arguments, columns, status=0):
        result = run_with_stub("movement", *arguments, "--out", tmp_path / "cohort.csv", "--force", status=status)
        return read_columns(tmp_path / "cohort.csv", *columns.split()), result.stderr

    return run_movement


def write_label_file(path):
    joint_coord = np.tile(get_centred_keypoints_mm()[:15].T / 3 + 99, (4, 1, 1))
    scipy.io.savemat(path, {"joint_coord": joint_coord})


@pytest.mark.parametrize(
    ("tables", "expected_weeks", "expected_warning"),
    [
        ({"participants.tsv": "participant_id\tsession_id\tga\nsub-01\tses-1\t24\nsub-01\tses-2\t34"}, [24, 34], ""),
        ({"participants.tsv": "participant_id\tsession\tga\n1\t2\t34w0d\n1\t1\t24+0"}, [24, 34], ""),
        ({SESSIONS_TABLE: "session_id\tscan_age\n1\t24\n2\t34"}, [24, 34], ""),
        ({SESSIONS_TABLE: "session_id\tga\tscan_age\nses-1\t40\t24\nses-2\t40\t34"}, [24, 34], "not ga of 40 weeks"),
        ({SESSIONS_TABLE: "session_id\tga\nses-1\t24"}, [24, None], "has no row for sub-01_ses-2"),
        ({"participants.tsv": "participant_id\tga\nsub-01\t24"}, [24, 24], "one age for all sessions"),
        ({"participants.tsv": "participant_id\tga\n"}, [None, None], "has no row"),
        (
            {
                "participants.tsv": "participant_id\tga\n01\t39",
                "participants.json": {"GA": {"Description": "At birth"}},
            },
            [None, None],
            "age at birth",
        ),
    ],
)
def test_each_session_gets_its_own_age_or_a_warning(tmp_path, caplog, tables, expected_weeks, expected_warning):
    runs = list_bids_runs(write_dataset(tmp_path, TWO_SESSIONS, tables))
    assert [run.find_gestational_weeks() for run in runs] == expected_weeks
    assert expected_warning in caplog.text if expected_warning else not caplog.text


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [("sub-01\t24\nsub-01\t34", "2 rows for sub-01, with ages of 24 and 34"), ("sub-01\t210", "line 2: ga is 210")],
)
def test_a_conflicting_or_impossible_age_is_an_error(tmp_path, rows, expected_message):
    run, _ = list_bids_runs(write_dataset(tmp_path, TWO_SESSIONS, {"participants.tsv": f"participant_id\tga\n{rows}"}))
    with pytest.raises(Refused, match=expected_message):
        run.find_gestational_weeks()


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("a.mat,3,300", "line 2: ga_weeks is 300"),
        ("a.mat,3,0", "line 2: ga_weeks is 0"),
        ("a.mat,-3,30", "line 2: frame_interval_s is -3"),
        ("a.mat,3500,30", "line 2: frame_interval_s is 3500"),
        ("a.mat,3,30\na.mat,3,31", "2 rows for a.mat that differ"),
    ],
)
def test_an_impossible_series_table_is_an_error(tmp_path, rows, expected_message):
    write_label_file(write_files(tmp_path, {"series.csv": f"file,frame_interval_s,ga_weeks\n{rows}"}) / "a.mat")
    with pytest.raises(Refused, match=expected_message):
        api.load(tmp_path / "a.mat")


def test_a_bad_sidecar_affects_only_its_own_run_and_later_echoes_are_used(compute_cohort, tmp_path, caplog):
    runs = ["sub-1_task-rest_run-01", "sub-2_task-rest", "sub-3_task-rest_echo-2", "sub-3_task-rest_echo-3"]
    sidecars = {
        "sub-1/anat/sub-1_T2w.json": '{"EchoTime": 0.1,}',
        "sub-1/func/sub-1_task-rest_run-01_bold.json": {"run": 1},
        "sub-2/func/sub-2_task-rest_bold.json": "{",
    }
    dataset = write_dataset(tmp_path / "in", [*runs, "sub-4_task-rest_part-phase"], sidecars)
    rows, errors = compute_cohort(dataset, columns="participant_id run frame_interval_s", status=1)
    assert rows == [("sub-1", "01", "3.0"), ("sub-3", "", "3.0")]
    assert "sub-2_task-rest_bold.json is not a JSON object" in errors
    assert "echo 2 is used" in caplog.text
    assert "no magnitude image" in caplog.text


def test_labels_and_covariates_survive_replay_and_each_run_is_counted_once(run_with_stub, compute_cohort, tmp_path):
    participants = "participant_id\tsex\tz_score\tga_weeks\nsub-01\tF\t-1.5\t30\nsub-02\t=1+1\tn/a\tn/a"
    runs = "sub-01_ses-a_task-rest_run-2", "sub-02_ses-b_task-rest_run-1"
    dataset = write_dataset(tmp_path / "in", runs, {"participants.tsv": participants})
    derivatives = dataset / "derivatives/fetaltrack"
    columns = "participant_id session run ga_weeks sex z_score mean_head_displacement_mm"
    expected_rows = [("sub-01", "a", "2", "30.0", "F", "-1.5", "0.5"), ("sub-02", "b", "1", "", "'=1+1", "", "0.5")]
    replay_arguments = "replay", dataset, "--out", derivatives, "--export", "csv,mat", "--participant-label"
    run_with_stub(*replay_arguments, "01")
    assert compute_cohort(derivatives, columns=columns)[0] == expected_rows[:1]
    assert compute_cohort(dataset, derivatives, columns=columns)[0] == expected_rows
    run_with_stub(*replay_arguments, "sub-02")
    for inputs in [dataset], [derivatives], [tmp_path], sorted(derivatives.glob("sub-*/*/func/*")):
        assert compute_cohort(*inputs, columns=columns)[0] == expected_rows
    assert compute_cohort(derivatives, "--participant-label", "02", columns=columns)[0] == expected_rows[1:]
    assert "--participant-label 03 is not" in run_with_stub(*replay_arguments, "01,03", status=1).stderr


def test_results_beside_their_scans_are_neither_inputs_nor_hide_other_scans(run_with_stub, compute_cohort, tmp_path):
    scans = write_files(tmp_path / "in", {"a.nii": create_image(seed=1), "b.nii": create_image(seed=2)})
    run_with_stub("replay", scans / "a.nii", "--out", scans / "first.jsonl", "--export", "mat,fmri", "--masks")
    assert compute_cohort(scans, columns="file series")[0] == [("first.jsonl", "a"), ("b.nii", "b")]
    run_with_stub("replay", scans, "--out", tmp_path / "all.jsonl")
    assert compute_cohort(tmp_path / "all.jsonl", columns="series")[0] == ["a", "b"]
    assert compute_cohort(tmp_path / "all.jsonl", scans / "a.nii", scans / "b.nii", columns="series")[0] == ["a", "b"]
    write_files(scans, {"a.nii": create_image(volume_count=5)})
    assert compute_cohort(scans, columns="file frames")[0] == [("a.nii", "5"), ("b.nii", "3")]


def test_incomplete_results_are_reported(run_with_stub, compute_cohort, tmp_path):
    write_files(tmp_path, {"a.nii": create_image(), "out/b.jsonl.partial": ""})
    run_with_stub("replay", tmp_path / "a.nii", "--out", tmp_path / "out")
    write_files(tmp_path, {"out/a.jsonl.errors": "volume 3 is truncated"})
    rows, errors = compute_cohort(tmp_path / "out", columns="file", status=1)
    assert rows == ["a.jsonl"]
    assert "a.jsonl.errors" in errors
    assert "b.jsonl.partial is from an interrupted" in errors


def test_a_dicom_tree_gives_one_result_for_each_time_series(run_with_stub, compute_cohort, tmp_path):
    volume_counts = {"p1/s1/epi": 3, "p1/s1/localizer": 1, "p1/s2/epi": 2, "p2/s1": 2, "p2/s1/.": 3}
    for number, (directory, volume_count) in enumerate(volume_counts.items(), 1):
        tags = {"SeriesNumber": number, "SeriesInstanceUID": f"1.2.{number}"}
        export = write_export([create_siemens_mosaic(index, **tags) for index in range(volume_count)], tmp_path / "new")
        (tmp_path / "in" / directory).mkdir(parents=True, exist_ok=True)
        for file in export.iterdir():
            file.rename(tmp_path / "in" / directory / f"{number}-{file.name}")
    columns = "participant_id session run frames"
    expected_rows = [("p1", "s1", "1", "3"), ("p1", "s2", "3", "2"), ("p2", "s1", "4", "2"), ("p2", "s1", "5", "3")]
    assert compute_cohort(tmp_path / "in", columns=columns)[0] == expected_rows
    for participant in "p1", "p2":
        run_with_stub("replay", tmp_path / "in", "--out", tmp_path / "out", "--participant-label", participant)
    poses_files = sorted(path.relative_to(tmp_path / "out").as_posix() for path in tmp_path.rglob("*.jsonl"))
    assert poses_files == ["p1/s1/epi.jsonl", "p1/s2/epi.jsonl", "p2/s1/series-4.jsonl", "p2/s1/series-5.jsonl"]
    assert run_with_stub("replay", tmp_path / "in", "--out", tmp_path / "out").stderr.count("already complete") == 4
    assert compute_cohort(tmp_path / "in", tmp_path / "out", columns=columns)[0] == expected_rows


def test_files_of_the_same_name_get_different_exams_for_labelling(tmp_path):
    write_files(tmp_path, {"p1/bold.nii": create_image(1), "p2/bold.nii": create_image(1)})
    assert [scan.exam for scan in read_scans_for_labelling(tmp_path, None, None)] == ["p1/bold", "p2/bold"]


def test_fitted_poses_give_way_to_their_labels_and_have_no_noise_floor(run_with_stub, compute_cohort, tmp_path, caplog):
    write_label_file(write_files(tmp_path / "in", {"series.csv": "file,frame_interval_s\na.mat,3"}) / "a.mat")
    run_with_stub("fit", tmp_path / "in/a.mat", "--out", tmp_path / "in/a.jsonl")
    assert compute_cohort(tmp_path / "in", columns="file noise_floor_knee_L")[0] == [("a.mat", "0.0")]
    assert compute_cohort(tmp_path / "in/a.jsonl", columns="noise_floor_knee_L head_valid_share")[0] == [("", "")]
    assert "is from `fit`" in caplog.text
