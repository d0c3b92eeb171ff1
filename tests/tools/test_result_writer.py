"""The life cycle of a run's output files, and the cost of its image exports."""

import gc
from dataclasses import replace
from unittest.mock import Mock

import nibabel
import pytest

from fetaltrack.tools.analysis.exports.head_resampling import HeadSpaceResampler
from fetaltrack.tools.analysis.exports.result_writer import ResultWriter


@pytest.fixture(scope="module")
def result_and_volume(loaded_tracker, sample):
    """Return the tracking result of the sample volume, and that volume."""
    volume, _ = sample
    loaded_tracker.reset()
    return loaded_tracker.track_volume(volume), volume


def count_resamplers():
    gc.collect()
    return sum(type(instance) is HeadSpaceResampler for instance in gc.get_objects())


def test_the_brain_mask_network_runs_once_for_all_exports(result_and_volume, tmp_path):
    result, volume = result_and_volume
    compute_logits = Mock(wraps=result.compute_brain_mask_logits)
    with ResultWriter(tmp_path / "a.jsonl", {"fmri", "brain masks"}) as writer:
        writer.add_tracking_result(replace(result, compute_brain_mask_logits=compute_logits), volume)
        writer.finalize_outputs()
    assert compute_logits.call_count == 1
    for name in "a_desc-brain_mask.nii.gz", "a_space-head_desc-brain_mask.nii.gz":
        assert nibabel.load(tmp_path / name).get_fdata().any()


def test_only_the_current_series_keeps_a_resampler(result_and_volume, tmp_path):
    result, volume = result_and_volume
    initial_count = count_resamplers()
    with ResultWriter(tmp_path / "a.jsonl", {"fmri"}) as writer:
        for series in "first", "second":
            writer.add_tracking_result(replace(result, pose=replace(result.pose, series=series)), volume)
        assert count_resamplers() == initial_count + 1
        writer.finalize_outputs()
    for stem in "a", "a_series-2":
        image = nibabel.load(tmp_path / f"{stem}_space-head_desc-preproc_bold.nii.gz")
        assert image.shape[3] == 1
        assert image.get_fdata().any()


def test_an_interrupted_run_keeps_its_poses_in_the_partial_file(result_and_volume, tmp_path):
    with pytest.raises(KeyboardInterrupt), ResultWriter(tmp_path / "a.jsonl", {"csv"}) as writer:
        writer.add_tracking_result(*result_and_volume)
        assert (tmp_path / "a.jsonl.partial").read_text().count("\n") == 1
        raise KeyboardInterrupt
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl.partial"]
