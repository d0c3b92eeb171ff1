"""Compare the outputs of the GPU engines with a CPU reference, and measure their latency.

Run `python -m engines.check tracker/model` in a checkout. It requires only NumPy, torch, ONNX and the runtime of each
engine to be checked.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from . import EngineUnavailableError
from .runtimes.registry import ENGINES, HEAD_FILE, REFINEMENT_FILE, create_engine, create_runner

Network = Callable[..., Sequence[np.ndarray]]
Outputs = list[np.ndarray]

_REFERENCE_ENGINE = "torch-cpu"
_IMAGE_SHAPES = (80, 120, 120), (64, 80, 88), (56, 112, 112)  # inputs of the keypoint network
_PATCH_BATCH_SHAPE = (15, 2, 16, 16, 16)  # input of the refinement network
_HEAD_CROP_SHAPE = (1, 1, 32, 32, 32)  # input of the head network
_REFINED_CLASS_COUNT = 8  # keypoint classes that the refinement network handles
_COMPARED_VOXEL_COUNT = 64  # per heatmap
_MAX_RELATIVE_ERROR = 0.02  # half precision gives a few thousandths
_MIN_REFERENCE_RMS = 0.02  # floor of the error's denominator, because vector fields are near zero without a fetus
_INPUT_COUNT = 3  # distinct inputs per case, so that a stale output is detected
_REPEAT_COUNT = 10  # runs per input


class CheckCase(NamedTuple):
    """Several inputs of one shape for one network."""

    network_name: str
    inputs: list[tuple[np.ndarray, ...]]


def main() -> None:
    """Check each selected engine. Exit with an error if any engine fails or none can run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="model directory")
    parser.add_argument(
        "--engine", action="append", choices=ENGINES, help="engine to check; repeatable (default: all GPU engines)"
    )
    arguments = parser.parse_args()
    cases = list(_generate_cases(np.random.default_rng(0)))
    reference_networks = _load_networks(_REFERENCE_ENGINE, arguments.model)
    expected_by_case = [_compute_outputs(reference_networks[case.network_name], case) for case in cases]
    print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none available to torch'}")

    results = []
    for engine_name in arguments.engine or [name for name, spec in ENGINES.items() if spec.on_gpu]:
        try:
            networks = _load_networks(engine_name, arguments.model)
            for case, expected in zip(cases, expected_by_case, strict=True):
                results.append(_compare_with_reference(engine_name, networks[case.network_name], case, expected))
        except (ModuleNotFoundError, EngineUnavailableError) as error:
            print(f"{engine_name}: not installed: {error}")
        except Exception as error:  # each runtime defines its own exception types
            print(f"{engine_name}: ERROR: {error}")
            results.append(False)
    if not results:
        sys.exit("no engine ran; install a GPU runtime, or select a CPU engine with --engine")
    if not all(results):
        sys.exit("an engine failed; see the lines marked FAIL or ERROR")


def _compute_outputs(network: Network, case: CheckCase) -> list[Outputs]:
    """Run `network` on each input of `case`, and copy the outputs, which the next run would overwrite."""
    return [[output.copy() for output in network(*inputs)] for inputs in case.inputs]


def _compare_with_reference(engine_name: str, network: Network, case: CheckCase, expected: list[Outputs]) -> bool:
    """Run `case` repeatedly, print its error and latency, and return True if the error is within tolerance."""
    errors, durations_ms = [], []
    for _ in range(_REPEAT_COUNT):
        for inputs, expected_outputs in zip(case.inputs, expected, strict=True):
            start_s = time.perf_counter()
            outputs = network(*inputs)
            durations_ms.append(1000 * (time.perf_counter() - start_s))
            errors += _compute_output_errors(case, outputs, expected_outputs)
    max_error = np.max(errors)
    has_passed = bool(max_error < _MAX_RELATIVE_ERROR)
    shape = " x ".join(map(str, case.inputs[0][0].shape))
    print(
        f"{engine_name}: {case.network_name} at {shape}: {'PASS' if has_passed else 'FAIL'}, error {max_error:.1e}, "
        f"median {np.median(durations_ms):.2f} ms, first run {durations_ms[0]:.0f} ms"
    )
    return has_passed


def _load_networks(engine_name: str, model_directory: Path) -> dict[str, Network]:
    engine = create_engine(engine_name, model_directory)

    def run_keypoint_network(image: np.ndarray) -> Sequence[np.ndarray]:
        logits, fields = engine.infer(image)
        keypoint_logits, mask_logits = logits[:-1], logits[-1]
        return keypoint_logits, mask_logits, fields

    return {
        "keypoints": run_keypoint_network,
        "refinement": create_runner(engine_name, model_directory / REFINEMENT_FILE).run,
        "head": create_runner(engine_name, model_directory / HEAD_FILE).run,
    }


def _generate_cases(rng: np.random.Generator) -> Iterator[CheckCase]:
    # The first shape is repeated, as when tracking returns from crops to the full field of view.
    for shape in *_IMAGE_SHAPES, _IMAGE_SHAPES[0]:
        yield CheckCase("keypoints", [(_make_smooth_noise((1, 1, *shape), rng)[0, 0],) for _ in range(_INPUT_COUNT)])
    refinement_inputs: list[tuple[np.ndarray, ...]] = [
        (_make_smooth_noise(_PATCH_BATCH_SHAPE, rng), rng.integers(_REFINED_CLASS_COUNT, size=_PATCH_BATCH_SHAPE[0]))
        for _ in range(_INPUT_COUNT)
    ]
    yield CheckCase("refinement", refinement_inputs)
    yield CheckCase("head", [(_make_smooth_noise(_HEAD_CROP_SHAPE, rng),) for _ in range(_INPUT_COUNT)])


def _make_smooth_noise(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return noise of the (n, channels, i, j, k) `shape`, with about the intensity and texture of a normalized scan."""
    low_resolution_shape = (*shape[:2], *(side // 4 for side in shape[2:]))
    noise = rng.uniform(0.3, 1.7, low_resolution_shape).astype(np.float32)
    return functional.interpolate(torch.from_numpy(noise), shape[2:], mode="trilinear").numpy()


def _compute_output_errors(
    case: CheckCase, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> list[float]:
    """Return each output's relative error. Only the top heatmap voxels are compared, since a GPU returns no others."""
    if case.network_name == "keypoints":
        expected_logits = expected[0]
        thresholds = np.sort(expected_logits.reshape(len(expected_logits), -1))[:, -_COMPARED_VOXEL_COUNT]
        is_compared = expected_logits >= thresholds[:, None, None, None]
        actual = [actual[0][is_compared], *actual[1:]]
        expected = [expected_logits[is_compared], *expected[1:]]
    return list(map(_compute_relative_error, actual, expected))


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    reference_rms = max(np.sqrt(np.square(expected).mean()), _MIN_REFERENCE_RMS)
    return float(np.sqrt(np.square(actual - expected).mean()) / reference_rms)


if __name__ == "__main__":
    main()
