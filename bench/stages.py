"""Times peak detection, belief propagation and the body fit against standard libraries on the same input."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout

import numpy as np
import smplx
import torch
from pgmpy.factors.discrete import DiscreteFactor
from pgmpy.inference import BeliefPropagation
from pgmpy.models import DiscreteMarkovNetwork
from skimage.feature import peak_local_max

from ..engines import Engine
from ..proto import Smpl, Volume
from ..tracker.body.fitter import BodyFitter
from ..tracker.body.model import BodyModel
from ..tracker.image.bias_field import correct_bias_field
from ..tracker.image.image import Image
from ..tracker.image.network_grid import resample_network_input
from ..tracker.keypoints.belief_propagation import run_min_sum
from ..tracker.keypoints.channels import KEYPOINT_CLASSES
from ..tracker.keypoints.mrf import PARENTS, compute_potentials
from ..tracker.keypoints.network_outputs import CANDIDATE_COUNT, run_keypoint_network
from ..tracker.keypoints.peaks import MIN_PEAK_LOGIT, find_top_peaks
from ..tracker.timer import StageTimer

# The learning rate of Liu et al. 2025.
_ADAM_LEARNING_RATE = 1e-3
_MAX_ADAM_STEPS = 2000


def measure_stages_ms(engine: Engine, samples: Iterable[tuple[Volume, np.ndarray]]) -> dict[str, tuple[float, float]]:
    """Return, for each stage, the median duration in ms of fetaltrack's implementation and of the baseline.

    `samples` are consecutive volumes of one 30-week fetus, each with its true (16, 3) keypoints in mm. `engine` runs
    the keypoint network, which provides the stages' inputs and is not timed.
    """
    body = BodyModel.load()
    fitter = BodyFitter(body)
    adam_fitter = _AdamFitter(body)
    fetaltrack_ms: defaultdict[str, list[float]] = defaultdict(list)
    baseline_ms: defaultdict[str, list[float]] = defaultdict(list)
    previous_fit = None

    for volume, true_keypoints_mm in samples:
        image = resample_network_input(correct_bias_field(Image(volume.data, volume.lps_from_voxel)))
        logits = engine.infer(image.data)[0][: len(KEYPOINT_CLASSES)].copy()
        _time_call(fetaltrack_ms["peaks"], find_top_peaks, logits, CANDIDATE_COUNT)
        _time_call(baseline_ms["peaks"], _find_peaks_with_skimage, logits)

        priors = body.bone_mean_mm, body.bone_sd_mm + 1, true_keypoints_mm, np.zeros(len(true_keypoints_mm))
        potentials = compute_potentials(run_keypoint_network(engine, image, StageTimer()), *priors)
        _time_call(fetaltrack_ms["belief propagation"], run_min_sum, PARENTS, *potentials)
        _time_call(baseline_ms["belief propagation"], _propagate_beliefs_with_pgmpy, *potentials)

        confidence = np.ones(len(true_keypoints_mm))
        fit = _time_call(fetaltrack_ms["body update"], fitter.fit_keypoints, true_keypoints_mm, confidence)
        assert fit is not None
        if previous_fit is not None:
            arguments = previous_fit.smpl, true_keypoints_mm, fit.residual_mm.mean()
            _time_call(baseline_ms["body update"], adam_fitter.fit_keypoints, *arguments)
        previous_fit = fit

    # The first call of each fetaltrack stage is a warm-up, and is excluded.
    return {
        stage: (float(np.median(durations_ms[1:])), float(np.median(baseline_ms[stage])))
        for stage, durations_ms in fetaltrack_ms.items()
    }


def _time_call[T](durations_ms: list[float], function: Callable[..., T], *arguments: object) -> T:
    """Return `function(*arguments)`, and append the duration of the call to `durations_ms`."""
    start_s = time.perf_counter()
    result = function(*arguments)
    durations_ms.append(1000 * (time.perf_counter() - start_s))
    return result


def _find_peaks_with_skimage(logits: np.ndarray) -> list[np.ndarray]:
    return [
        peak_local_max(heatmap, threshold_abs=MIN_PEAK_LOGIT, num_peaks=CANDIDATE_COUNT, exclude_border=False)
        for heatmap in logits
    ]


def _propagate_beliefs_with_pgmpy(unary: np.ndarray, pairwise: np.ndarray) -> None:
    """Run max-product calibration, the equivalent of `run_min_sum`, on the MRF with costs `unary` and `pairwise`."""
    edges = [(str(parent), str(node)) for node, parent in enumerate(PARENTS)][1:]
    state_count = unary.shape[1]
    mrf = DiscreteMarkovNetwork(edges)
    for node, costs in enumerate(unary):
        mrf.add_factors(DiscreteFactor([str(node)], [state_count], np.exp(-costs)))
    for edge, costs in zip(edges, pairwise[1:], strict=True):
        mrf.add_factors(DiscreteFactor(edge, [state_count] * 2, np.exp(-costs)))
    BeliefPropagation(mrf).max_calibrate()


class _AdamFitter:
    """Fits SMPL parameters with Adam through smplx. It has no prior, which would only slow its convergence."""

    def __init__(self, body: BodyModel) -> None:
        with redirect_stdout(None):  # smplx prints a warning for a model with only 10 shape coefficients.
            self._model = smplx.SMPL("", data_struct=smplx.utils.Struct(**vars(body)))
        self._regressor = torch.tensor(1000 * body.keypoint_regressor).float()

    def fit_keypoints(self, initial: Smpl, keypoints_mm: np.ndarray, target_residual_mm: float) -> None:
        """Optimize from `initial` until the mean distance to the (16, 3) `keypoints_mm` is `target_residual_mm`."""
        parameters = {name: torch.tensor(value[None]).float().requires_grad_() for name, value in vars(initial).items()}
        optimizer = torch.optim.Adam(parameters.values(), _ADAM_LEARNING_RATE)
        target_mm = torch.tensor(keypoints_mm).float()
        for _ in range(_MAX_ADAM_STEPS):
            residuals_mm = (self._regressor @ self._model(**parameters).vertices[0] - target_mm).norm(dim=1)
            if residuals_mm.mean() <= target_residual_mm:
                return
            optimizer.zero_grad()
            residuals_mm.square().sum().backward()
            optimizer.step()
