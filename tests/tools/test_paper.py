"""The networks and the recipe of Xu et al. 2019."""

import json

import numpy as np
import pytest

from fetaltrack.engines.networks.keypoint_network import KeypointNetwork, NetworkConfig
from fetaltrack.engines.runtimes.half_precision import convert_to_half_precision
from fetaltrack.engines.runtimes.registry import NETWORK_FILE, REFINEMENT_FILE, create_engine
from fetaltrack.proto.keypoints import BRAIN, CONTRALATERAL_INDICES, KNEE_L, KNEE_R
from fetaltrack.proto.transforms import transform_points
from fetaltrack.tools.evaluation.mrf_ablation import compute_side_agnostic_errors
from fetaltrack.tools.training.annotations import annotate_crop
from fetaltrack.tools.training.recipes import PaperRecipe
from fetaltrack.tools.training.targets import TargetRenderer
from fetaltrack.tracker.keypoints.channels import (
    CLASS_OF_KEYPOINT,
    FIELD_CHANNEL_COUNT,
    HEATMAP_COUNT,
    HEATMAP_STRIDE,
    make_input_from_output,
)
from fetaltrack.tracker.keypoints.peaks import find_top_peaks
from fetaltrack.tracker.manifest import DEFAULT_MODEL_DIRECTORY, Manifest


@pytest.mark.parametrize(
    "config", [NetworkConfig("unet", 4), NetworkConfig("hourglass", 4, 2.0), NetworkConfig("compact", 4, 2.0)]
)
def test_layers_that_output_their_targets_decode_to_the_keypoint(config):
    keypoints_mm = np.random.default_rng(0).uniform(30, 66, (16, 3))
    targets, _ = TargetRenderer(32, config).render_heatmaps(annotate_crop(keypoints_mm))
    network = KeypointNetwork(config, HEATMAP_COUNT, FIELD_CHANNEL_COUNT)
    network.layers.forward = lambda image: (targets if config.gaussian_sd else targets.logit(1e-9), None)
    peaks = find_top_peaks(network(None)[0][0].numpy(), 1)
    peak_voxel, mass = (result[CLASS_OF_KEYPOINT[BRAIN], 0] for result in peaks)
    peak_mm = 3 * transform_points(make_input_from_output(HEATMAP_STRIDE), peak_voxel)
    assert np.linalg.norm(peak_mm - keypoints_mm[BRAIN]) < 1
    assert 0.6 < mass < 1.05


def test_the_learning_rate_restarts_twice_and_ends_near_zero():
    rates = np.array([PaperRecipe(700).compute_learning_rate(step) for step in range(700)])
    assert np.flatnonzero(np.diff(rates) > 0).tolist() == [99, 299]
    assert rates[[0, 100, 300]].tolist() == [5e-3] * 3
    assert rates[-1] < 1e-6


def test_side_agnostic_errors_ignore_swapped_sides_but_count_a_shared_peak():
    true_mm = np.random.default_rng(0).uniform(0, 200, (16, 3))
    predicted_mm = true_mm[CONTRALATERAL_INDICES]
    predicted_mm[KNEE_L] = predicted_mm[KNEE_R]
    assert np.flatnonzero(compute_side_agnostic_errors(predicted_mm, true_mm)).tolist() in ([KNEE_L], [KNEE_R])


def test_a_unet_trains_runs_on_every_cpu_runtime_and_is_compared(fetaltrack, run_in_process, public_data, tmp_path):
    train = "train", "--out", tmp_path, "--batch-size", 2, "--steps", 2, "--workers", 0, "--clear", "--patch", 32
    assert "multiple of 8" in run_in_process(*train, "--patch", 36, status=1).stderr
    fetaltrack(*train, "--network", "unet", "--width", 4, "--recipe", "paper")
    assert "--network unet --width 4 --recipe paper" in run_in_process(*train, status=1).stderr
    assert list(Manifest.load(tmp_path).voxel_mm) == [3, 3]
    assert not (tmp_path / REFINEMENT_FILE).exists()

    (half_directory := tmp_path / "half").mkdir()
    (half_directory / NETWORK_FILE).write_bytes(convert_to_half_precision(tmp_path / NETWORK_FILE).SerializeToString())
    image = np.random.default_rng(0).random((16, 24, 32), np.float32)
    expected_logits = create_engine("torch-cpu", tmp_path).infer(image)[0]
    assert expected_logits.shape == (HEATMAP_COUNT, 8, 12, 16)
    for engine_name, directory in ("openvino", tmp_path), ("onnxruntime-cpu", half_directory):
        logits = create_engine(engine_name, directory).infer(image)[0]
        np.testing.assert_allclose(np.exp(logits), np.exp(expected_logits), 0.1, 2e-3)

    table_path = tmp_path / "table.json"
    options = "--motion", public_data / "fetal-motion", "--fetuses", 1, "--out", table_path
    run_in_process("compare", tmp_path, DEFAULT_MODEL_DIRECTORY, *options)
    results = json.loads(table_path.read_text())["errors"].values()
    unet_peaks, unet_mrf, shipped_peaks, shipped_mrf = (result["within_10_mm"]["all"] for result in results)
    assert max(unet_peaks, unet_mrf) < 0.2
    assert 0.8 < shipped_peaks < shipped_mrf
