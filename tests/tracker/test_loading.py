"""The networks and input shapes that `load_tracker` selects, and the completeness of its warm-up."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fetaltrack.engines.runtimes import registry
from fetaltrack.proto.pose import get_keypoint_array
from fetaltrack.tracker import Tracker, load_tracker, loading
from fetaltrack.tracker.manifest import DEFAULT_MODEL_DIRECTORY


def record_input_shapes(engine, shapes):
    def infer(image):
        shapes.append(image.shape)
        return engine.infer(image)

    return SimpleNamespace(name=engine.name, infer=infer)


def test_tracking_network_processes_the_crops_only(frames, tmp_path):
    shutil.copytree(DEFAULT_MODEL_DIRECTORY, tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / registry.NETWORK_FILE, tmp_path / registry.TRACKING_NETWORK_FILE)
    loaded = load_tracker(tmp_path, "openvino")
    search_shapes, crop_shapes = [], []
    networks = loaded.networks._replace(
        keypoints=record_input_shapes(loaded.networks.keypoints, search_shapes),
        tracking=record_input_shapes(loaded.networks.tracking, crop_shapes),
    )
    tracker = Tracker(networks, loaded.manifest, loaded.body)
    assert all(tracker.step(volume).trunk.valid for volume, _ in frames[:3])
    assert search_shapes == [(80, 88, 96)]
    assert len(crop_shapes) == 2
    assert networks.fingerprint != registry.compute_model_fingerprint(DEFAULT_MODEL_DIRECTORY)


def test_auto_selects_torch_cuda_if_it_is_the_only_gpu_engine_and_plans_every_crop(loaded_tracker, frames, monkeypatch):
    shapes = []

    def create_stub_engine(name, directory):
        if name != "torch-cuda":
            raise ModuleNotFoundError(name=name)
        return record_input_shapes(loaded_tracker.engine, shapes)

    monkeypatch.setattr(loading, "has_cuda_driver", lambda: True)
    monkeypatch.setattr(loading, "create_engine", create_stub_engine)
    monkeypatch.setattr(
        loading, "create_batch_runner", lambda _, *args: registry.create_batch_runner("openvino", *args)
    )
    tracker = load_tracker()
    tracker.step(frames[0][0])
    planned_shapes, inference_count = set(shapes), len(shapes)
    for volume, true_keypoints_mm in frames[1:3]:
        errors_mm = np.linalg.norm(get_keypoint_array(tracker.step(volume)) - true_keypoints_mm, axis=1)
        assert np.median(errors_mm) < 3
    crop_shapes = shapes[inference_count:]
    assert len(crop_shapes) == 2
    assert all(shape in planned_shapes and len(set(shape)) == 1 for shape in crop_shapes)


@pytest.mark.skipif(registry.has_cuda_driver(), reason="needs a machine with no GPU")
def test_tracking_compiles_no_kernel_and_imports_no_torch_after_loading():
    """This needs a new process, because other tests compile kernels in this one."""
    script_path = Path(__file__).with_name("list_late_kernels.py")
    result = subprocess.run([sys.executable, "-P", script_path], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_a_lost_head_is_searched_only_at_its_known_scale(loaded_tracker, frames):
    shapes, volume = [], frames[0][0]
    networks = loaded_tracker.networks._replace(keypoints=record_input_shapes(loaded_tracker.engine, shapes))
    tracker = Tracker(networks, loaded_tracker.manifest, loaded_tracker.body)
    assert tracker.step(volume).head.valid
    for index in 1, 2:
        assert tracker.step(replace(volume, index=index, data=0 * volume.data)).status == "lost"
    assert max(map(np.prod, shapes)) == volume.data.size
