"""A batch skips exactly the results that are up to date, survives being killed, and overwrites nothing else."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from offline_fixtures import create_image, read_columns, read_tree, write_dataset, write_files

from fetaltrack.proto import Refused
from fetaltrack.tools import api
from fetaltrack.tools.analysis.batch import run_in_processes
from fetaltrack.tools.io.output_files import check_output_paths
from fetaltrack.tools.io.prefetch import prefetch_items

RUNS = "sub-1_task-rest", "sub-2_task-rest"
PARTICIPANTS = {"participants.tsv": "participant_id\tga\tsex\nsub-1\t28\tF\nsub-2\t30\tM\n"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_a_batch_that_is_killed_and_restarted_ends_with_the_same_files(tmp_path):
    dataset = write_dataset(tmp_path / "in", RUNS, PARTICIPANTS)
    options = "--export", "csv,mat,smpl,bids,fmri", "--masks"
    command = [sys.executable, Path(__file__).with_name("killed_batch.py"), tmp_path / "out", dataset, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "error" not in result.stderr.lower(), result.stderr
    assert int(result.stdout) >= 6
    expected_files = read_tree(tmp_path / "out/uninterrupted")
    assert len(expected_files) == 2 + 2 * 17
    for directory in (tmp_path / "out").glob("trial-*"):
        assert read_tree(directory) == expected_files


def test_only_damaged_or_outdated_results_are_made_again(run_with_stub, tmp_path):
    dataset, output_directory = write_dataset(tmp_path / "in", RUNS, PARTICIPANTS), tmp_path / "out"
    csv_path = output_directory / "sub-1/func/sub-1_task-rest_poses.csv"

    def count_tracked_runs(*options):
        return run_with_stub("replay", dataset, "--out", output_directory, *options).stderr.count("wrote 3 poses")

    assert [count_tracked_runs(), count_tracked_runs("--export", "csv"), count_tracked_runs()] == [2, 2, 0]
    complete_files = read_tree(output_directory)
    csv_path.write_bytes(csv_path.read_bytes()[:-100])
    assert count_tracked_runs() == 1
    assert read_tree(output_directory) == complete_files

    write_files(dataset, {"participants.tsv": "participant_id\tga\tsex\nsub-1\t29\tF\nsub-2\t30\tF\n"})
    assert count_tracked_runs() == 1
    assert read_columns(csv_path, "ga_weeks") == ["29.0"] * 3
    run_with_stub("movement", output_directory, "--out", tmp_path / "cohort.csv")
    assert read_columns(tmp_path / "cohort.csv", "sex") == ["F", "F"]

    write_files(dataset, {"sub-1/func/sub-1_task-rest_bold.json": {"VolumeTiming": [0, 3, 9]}})
    assert count_tracked_runs() == 1
    write_files(dataset, {"sub-2/func/sub-2_task-rest_bold.nii.gz": create_image(seed=9)})
    assert [count_tracked_runs(), count_tracked_runs("--tr", 2), count_tracked_runs("--tr", 2)] == [1, 2, 0]


def test_another_patients_file_of_the_same_name_is_neither_skipped_nor_overwritten(run_with_stub, tmp_path):
    scans = write_files(tmp_path / "in", {"p1/bold.nii": create_image(seed=1), "p2/bold.nii": create_image(4, seed=2)})
    (output_directory := tmp_path / "out").mkdir()
    run_with_stub("replay", scans / "p1/bold.nii", "--out", output_directory, "--export", "csv")
    first_files = read_tree(output_directory)
    assert not any(b"p1" in contents for contents in first_files.values())
    second_arguments = "replay", scans / "p2/bold.nii", "--out", output_directory
    assert "made from another input" in run_with_stub(*second_arguments, status=1).stderr
    assert read_tree(output_directory) == first_files
    run_with_stub(*second_arguments, "--force")
    assert set(read_tree(output_directory)) == {"bold.jsonl", "bold.jsonl.provenance"}
    run_with_stub("replay", scans, "--out", tmp_path / "both")
    assert [len((tmp_path / f"both/{name}/bold.jsonl").read_text().splitlines()) for name in ("p1", "p2")] == [3, 4]


@pytest.mark.parametrize(
    ("input_name", "output_name"),
    [
        ("a.nii", "a.json"),
        (".", "a.json"),
        (".", "participants.tsv"),
        (".", "sub-1/sub-1_sessions.tsv"),
        ("sub-1/func/sub-1_task-rest_bold.nii.gz", "participants.tsv"),
        ("sub-1/func/sub-1_task-rest_bold.nii.gz", "task-rest_bold.json"),
        ("a.mat", "series.csv"),
        (".", "s1/series.csv"),
        ("s1", "s1/s1.mat"),
    ],
)
def test_force_never_overwrites_the_metadata_of_an_input(tmp_path, input_name, output_name):
    write_dataset(tmp_path, RUNS[:1], {"a.nii": "x", "a.mat": "x", output_name: "x"})
    with pytest.raises(Refused, match="is an input"):
        check_output_paths(tmp_path / output_name, force=True, inputs=[tmp_path / input_name])


def test_parallel_jobs_give_the_poses_of_a_serial_batch(scanner, run_in_process, tmp_path):
    paths = [scanner.write_nifti(tmp_path / name, volume_count=2) for name in ("a.nii", "b.nii")]
    (broken_path := tmp_path / "broken.nii").write_text("x")
    result = run_in_process("replay", broken_path, *paths, "--out", tmp_path / "out", "--jobs", 2, status=1)
    assert "broken.nii cannot be read" in result.stderr
    assert "1 of 3 series failed" in result.stderr
    expected_mm = api.track(paths[0]).keypoints_mm
    for name in "ab":
        assert api.load(tmp_path / f"out/{name}.jsonl").keypoints_mm == pytest.approx(expected_mm, abs=0.01)


def test_a_killed_worker_is_reported():
    for wait_for_result in run_in_processes([partial(os._exit, 1)], 1):
        with pytest.raises(Refused, match="use fewer --jobs"):
            wait_for_result()


def test_prefetching_keeps_the_order_of_items_and_errors_and_stops_when_closed():
    produced_items = []

    def generate_items():
        for number in range(100):
            produced_items.append(number)
            yield 1 / (50 - number)

    received_items = []
    with pytest.raises(ZeroDivisionError):
        received_items.extend(prefetch_items(generate_items()))
    assert received_items == [1 / (50 - number) for number in range(50)]
    produced_items.clear()
    next(items := prefetch_items(generate_items(), depth=2))
    items.close()
    assert len(produced_items) <= 3
