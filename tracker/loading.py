"""Loads a tracker on the fastest engine that works, and warms it up with a self-test on the built-in volume."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from pickle import UnpicklingError

import numpy as np

from ..engines import EngineUnavailableError
from ..engines.runtimes.registry import (
    AUTO_ENGINE_ORDER,
    ENGINES,
    HEAD_FILE,
    REFINEMENT_FILE,
    TRACKING_NETWORK_FILE,
    compute_model_fingerprint,
    create_batch_runner,
    create_engine,
    has_cuda_driver,
)
from ..proto import Refused
from ..proto.keypoints import HEAD
from ..proto.pose import get_keypoint_array
from ..proto.transforms import make_affine
from .body.model import BodyModel
from .head.regressor import HEAD_BATCH_SIZES, HeadPoseRegressor
from .keypoints.refinement import REFINEMENT_BATCH_SIZES, KeypointRefiner
from .manifest import DEFAULT_MODEL_DIRECTORY, Manifest
from .networks import Networks
from .precompile import compile_band_kernels, precompile_in_subprocess
from .sample import load_sample_volume
from .tracker import Tracker

log = logging.getLogger(__name__)

_GPU_CROP_SIDES = 64, 80, 96, 112  # voxels of 3 mm; the largest contains a fetus at term
_MAX_SELF_TEST_ERROR_MM = 8.0
_SELF_TEST_VOLUME_COUNT = 3  # one detection in the full field of view, then tracking in cropped inputs
_SELF_TEST_STEP_MM = 3.0  # the fetus moves this far along each axis, because inference is skipped for a static one


class EngineNotInstalledError(Refused):
    """This machine lacks the engine's library or hardware. That is normal, so `auto` logs no warning for it."""


def load_tracker(
    model: Path | None = None, engine: str = "auto", body: Path | None = None, allow_failed_self_test: bool = False
) -> Tracker:
    """Return a warmed-up tracker for the model directory `model` and the body model file `body`, or the defaults.

    `engine` is "auto" or an engine's name. Raise `Refused` if it cannot run the model, or if the model does not find
    the head in the built-in volume. `allow_failed_self_test` skips the latter check, so that it can be evaluated.
    """
    if engine not in ("auto", *ENGINES):
        raise Refused(f"engine must be auto or one of {', '.join(ENGINES)}, not {engine!r}")
    directory = model or DEFAULT_MODEL_DIRECTORY
    manifest = Manifest.load(directory)
    body_model = BodyModel.load(body)
    *preferred_engines, last_engine = _list_auto_engines() if engine == "auto" else [engine]
    for name in preferred_engines:
        try:
            return _load_and_self_test(name, directory, manifest, body_model, allow_failed_self_test=False)
        except Refused as error:
            level = logging.INFO if isinstance(error, EngineNotInstalledError) else logging.WARNING
            log.log(level, "skipped: %s", error)
    return _load_and_self_test(last_engine, directory, manifest, body_model, allow_failed_self_test)


def _list_auto_engines() -> list[str]:
    """Return the engines that `auto` tries. Without a GPU, importing their runtimes would only delay the start."""
    if has_cuda_driver():
        return list(AUTO_ENGINE_ORDER)
    log.info("skipped: the GPU engines need an NVIDIA GPU and its driver")
    return [name for name in AUTO_ENGINE_ORDER if not ENGINES[name].on_gpu]


def _load_and_self_test(
    engine: str, directory: Path, manifest: Manifest, body: BodyModel, allow_failed_self_test: bool
) -> Tracker:
    try:
        tracker = Tracker(_load_networks(engine, directory, manifest), manifest, body)
        error_mm = _run_self_test(tracker)
    except ModuleNotFoundError as error:
        remedy = f'pip install ".[{ENGINES[engine].extra}]" in the checkout'
        raise EngineNotInstalledError(f"engine {engine} needs {error.name}, which comes with {remedy}") from error
    except EngineUnavailableError as error:
        raise EngineNotInstalledError(f"engine {engine} needs {error}") from error
    except Exception as error:  # each runtime has its own exception types
        detail = " ".join(str(error).split())[-300:]
        raise Refused(f"engine {engine} cannot run the model in {directory}: {detail}") from error
    if not (error_mm < _MAX_SELF_TEST_ERROR_MM or allow_failed_self_test):
        raise Refused(f"engine {engine}, with the model in {directory}, does not find the head in the built-in volume")
    return tracker


def _load_networks(engine: str, directory: Path, manifest: Manifest) -> Networks:
    keypoint_engine = create_engine(engine, directory)
    # The head network is independent of the others, so the default one serves a directory that has none.
    head_path = (directory if (directory / HEAD_FILE).exists() else DEFAULT_MODEL_DIRECTORY) / HEAD_FILE
    head = HeadPoseRegressor(create_batch_runner(engine, head_path, HEAD_BATCH_SIZES), manifest.head_error_calibration)
    refiner = None
    if (refiner_path := directory / REFINEMENT_FILE).exists():
        refiner = KeypointRefiner(create_batch_runner(engine, refiner_path, REFINEMENT_BATCH_SIZES))
    networks = Networks(keypoint_engine, head, refiner, fingerprint=compute_model_fingerprint(directory))
    if ENGINES[engine].on_gpu:  # a GPU runs the larger network in a millisecond, but plans each new shape for 50 ms
        for side in _GPU_CROP_SIDES:
            keypoint_engine.infer(np.zeros((side, side, side), np.float32))
        return networks._replace(planned_crop_sides=_GPU_CROP_SIDES)
    if (directory / TRACKING_NETWORK_FILE).exists():
        return networks._replace(tracking=create_engine(engine, directory, is_tracking_network=True))
    return networks


def _run_self_test(tracker: Tracker) -> float:
    """Track the built-in volume, which compiles the kernels, and return the largest head keypoint error in mm."""
    errors_mm = []
    try:
        with precompile_in_subprocess():
            for index in range(_SELF_TEST_VOLUME_COUNT):
                errors_mm.append(_measure_self_test_error_mm(tracker, index))
                if not errors_mm[-1] < _MAX_SELF_TEST_ERROR_MM:  # each further volume would repeat the slowest search
                    break
            compile_band_kernels()
    except (UnpicklingError, EOFError) as error:  # Numba's cache is the only pickle that tracking reads
        cache_directory = os.environ.get("NUMBA_CACHE_DIR") or Path(__file__).parent
        message = f"Numba's cache is damaged; delete the .nbi and .nbc files under {cache_directory}"
        raise RuntimeError(message) from error
    tracker.reset()
    return float(np.max(errors_mm))


def _measure_self_test_error_mm(tracker: Tracker, index: int) -> float:
    volume, true_keypoints_mm = load_sample_volume(index)
    shift_mm = np.full(3, index * _SELF_TEST_STEP_MM)
    lps_from_voxel = make_affine(np.eye(3), shift_mm) @ volume.lps_from_voxel
    keypoints_mm = get_keypoint_array(tracker.step(replace(volume, lps_from_voxel=lps_from_voxel)))
    tracker.run_deferred_updates()
    return float(np.linalg.norm(keypoints_mm - shift_mm - true_keypoints_mm, axis=1)[HEAD].max())
