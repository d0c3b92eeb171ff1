"""Agreement between the engines that run on this machine, and the checks of GPU engines that need no GPU."""

import re
import shutil
from functools import cache

import numpy as np
import onnx
import pytest

from fetaltrack.engines import check
from fetaltrack.engines.runtimes.half_precision import convert_to_half_precision
from fetaltrack.engines.runtimes.onnxruntime_runner import OnnxRuntimeRunner
from fetaltrack.engines.runtimes.openvino_engine import has_avx2
from fetaltrack.engines.runtimes.registry import (
    ENGINES,
    HEAD_FILE,
    NETWORK_FILE,
    REFINEMENT_FILE,
    create_engine,
    create_runner,
)
from fetaltrack.engines.runtimes.tensorrt_plan import build_plan
from fetaltrack.engines.runtimes.topk import append_topk_outputs
from fetaltrack.proto import Refused
from fetaltrack.proto.pose import get_confidence_array, get_keypoint_array
from fetaltrack.proto.transforms import compute_lps_from_head, compute_pose_distance
from fetaltrack.tracker import Tracker, load_tracker
from fetaltrack.tracker.head.regressor import HeadPoseRegressor, HeadPrediction
from fetaltrack.tracker.image.bias_field import correct_bias_field
from fetaltrack.tracker.image.image import Image
from fetaltrack.tracker.manifest import DEFAULT_MODEL_DIRECTORY

HAS_GPU = shutil.which("nvidia-smi") is not None
GPU_ENGINES = [name for name, spec in ENGINES.items() if spec.on_gpu]
REFERENCE_ENGINE = "onnxruntime-cpu"


@pytest.fixture(scope="module")
def get_tracker():
    """Return a function that loads the default model on a named engine, once per engine."""
    return cache(lambda engine_name: load_tracker(engine=engine_name))


@pytest.fixture(scope="module")
def reference_poses(get_tracker, frames):
    return track_first_volumes(get_tracker(REFERENCE_ENGINE), frames)


def track_first_volumes(tracker, frames):
    tracker.reset()
    return [tracker.step(volume) for volume, _ in frames[:3]]


def compute_max_difference_mm(poses, reference_poses):
    """Return the largest distance between corresponding keypoints whose reference confidence exceeds 0.9."""
    distances_mm = []
    for pose, reference in zip(poses, reference_poses, strict=True):
        is_confident = get_confidence_array(reference) > 0.9
        differences_mm = get_keypoint_array(pose) - get_keypoint_array(reference)
        distances_mm.append(np.linalg.norm(differences_mm[is_confident], axis=1))
    return np.concatenate(distances_mm).max()


def skip_if_unsupported(engine_name):
    if engine_name in GPU_ENGINES and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if engine_name == "openvino-int8" and not has_avx2():
        pytest.skip("needs a CPU with AVX2")


@pytest.mark.parametrize("engine_name", [name for name in ENGINES if name != REFERENCE_ENGINE])
def test_engine_matches_reference(engine_name, get_tracker, reference_poses, frames):
    skip_if_unsupported(engine_name)
    assert compute_max_difference_mm(track_first_volumes(get_tracker(engine_name), frames), reference_poses) < 0.5


def test_half_precision_network_matches_reference(get_tracker, reference_poses, frames, body, tmp_path):
    onnx.save(convert_to_half_precision(DEFAULT_MODEL_DIRECTORY / NETWORK_FILE), tmp_path / NETWORK_FILE)
    reference = get_tracker(REFERENCE_ENGINE)
    networks = reference.networks._replace(keypoints=create_engine(REFERENCE_ENGINE, tmp_path))
    poses = track_first_volumes(Tracker(networks, reference.manifest, body), frames)
    assert compute_max_difference_mm(poses, reference_poses) < 0.5


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
@pytest.mark.parametrize("engine_name", GPU_ENGINES)
def test_explicit_gpu_engine_does_not_fall_back_to_cpu(engine_name):
    with pytest.raises(Refused, match=f"engine {engine_name}"):
        load_tracker(engine=engine_name)


@pytest.mark.parametrize(
    ("corruption", "expected_message"), [("truncated", "cannot run"), ("zeroed", "does not find the head")]
)
def test_corrupt_model_is_rejected_at_load(tmp_path, corruption, expected_message):
    shutil.copytree(DEFAULT_MODEL_DIRECTORY, tmp_path, dirs_exist_ok=True)
    model = onnx.load(tmp_path / NETWORK_FILE)
    first_tensor = model.graph.initializer[0]
    first_tensor.raw_data = bytes(len(first_tensor.raw_data))
    byte_count = 1000 if corruption == "truncated" else None
    (tmp_path / NETWORK_FILE).write_bytes(model.SerializeToString()[:byte_count])
    with pytest.raises(Refused, match=expected_message):
        load_tracker(tmp_path)


def test_doctor_reports_each_engine_and_the_automatic_selection(
    run_in_process, monkeypatch, get_tracker, loaded_tracker
):
    # Reuse the trackers that the other tests loaded.
    monkeypatch.setattr("fetaltrack.tracker.load_tracker", lambda model, engine: get_tracker(engine))
    lines = run_in_process("doctor").stdout.splitlines()
    runtime_names = dict(match.groups() for line in lines if (match := re.match(r"(\S+) +ok: (\S+) ", line)))
    selected_engine = lines[-1].split()[-1]
    assert lines[-1].startswith("--engine auto ")
    assert runtime_names["openvino-f32"] == "openvino-f32"
    assert runtime_names["torch-cpu"] == "torch-cpu-f32"
    assert runtime_names[selected_engine] == loaded_tracker.engine.name
    if not HAS_GPU:
        assert selected_engine == ("openvino-int8" if has_avx2() else "openvino")


def test_keypoint_network_builds_with_tensorrt_rtx():
    trt = pytest.importorskip("tensorrt_rtx")
    model = append_topk_outputs(convert_to_half_precision(DEFAULT_MODEL_DIRECTORY / NETWORK_FILE))
    assert len(build_plan(trt, trt.Logger(trt.Logger.ERROR), model.SerializeToString())) > 2e6


@pytest.mark.parametrize("file_name", [REFINEMENT_FILE, HEAD_FILE])
def test_refinement_and_head_networks_build_with_tensorrt_rtx(file_name):
    trt = pytest.importorskip("tensorrt_rtx")
    onnx_bytes = (DEFAULT_MODEL_DIRECTORY / file_name).read_bytes()
    assert len(build_plan(trt, trt.Logger(trt.Logger.ERROR), onnx_bytes)) > 1e6


@pytest.mark.parametrize("engine_name", ["onnxruntime-cpu", "torch-cpu"])
def test_sparse_engine_returns_every_voxel_of_smallest_image(engine_name, get_tracker):
    image = np.random.default_rng(0).random((8, 8, 8), np.float32)
    dense_logits, _ = get_tracker("openvino").engine.infer(image)
    logits, _ = get_tracker(engine_name).engine.infer(image)
    np.testing.assert_allclose(logits, dense_logits, rtol=0.05, atol=0.3)


@pytest.mark.parametrize("engine_name", ["openvino", "openvino-int8"])
def test_head_network_at_reduced_precision_matches_float32(engine_name, sample):
    skip_if_unsupported(engine_name)
    volume, true_keypoints_mm = sample
    image = correct_bias_field(Image(volume.data, volume.lps_from_voxel))
    initial = HeadPrediction(compute_lps_from_head(true_keypoints_mm), 1.0)
    actual, expected = (
        HeadPoseRegressor(create_runner(name, DEFAULT_MODEL_DIRECTORY / HEAD_FILE)).predict_pose(image, initial)
        for name in (engine_name, "openvino-f32")
    )
    assert max(compute_pose_distance(actual.lps_from_head, expected.lps_from_head)) < 0.5
    assert actual.head_scale == pytest.approx(expected.head_scale, rel=0.03)
    assert actual.predicted_error_deg == pytest.approx(expected.predicted_error_deg, rel=0.03)


def test_check_passes_correct_engine_and_fails_engine_with_stale_outputs(monkeypatch, capsys):
    monkeypatch.setattr(check, "_IMAGE_SHAPES", [(32, 40, 48)])
    monkeypatch.setattr(check, "_REPEAT_COUNT", 1)
    monkeypatch.setattr("sys.argv", ["check", str(DEFAULT_MODEL_DIRECTORY), "--engine", "onnxruntime-cpu"])
    check.main()
    assert capsys.readouterr().out.count(": PASS,") == 4

    original_run, first_outputs = OnnxRuntimeRunner.run, {}

    def return_first_outputs(runner, *inputs):
        return first_outputs.setdefault(runner, original_run(runner, *inputs))

    monkeypatch.setattr(OnnxRuntimeRunner, "run", return_first_outputs)
    with pytest.raises(SystemExit, match="an engine failed"):
        check.main()
    assert capsys.readouterr().out.count(": FAIL,") == 4
