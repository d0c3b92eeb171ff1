"""Figure 2 of Liu et al. 2025 on a simulated cohort: surface error by round, by component count and by method."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.figure import Figure

from ...tracker.body.model import SHAPE_COMPONENT_COUNT, BodyModel
from ..body_model.fitting.biometry import MEASUREMENT_NAMES, measure_shape
from ..body_model.fitting.learning import BodyModelLearner
from ..body_model.fitting.observations import Observation
from ..body_model.fitting.registration import BodyRegistration
from ..body_model.fitting.surfaces import compute_mesh_surface
from .cohort import CohortSubject, simulate_cohort
from .scores import Metrics

StudyResults = dict[str, dict[str, Metrics]]
"""Median errors by the variable that is studied, and then by that variable's value."""

_ROUND_COUNT = 3
_TRUNCATED_COMPONENT_COUNTS = (1, 2, 4, 7)
_JOINT_FIT_STAGE_COUNT = 2
"""The stages of `BodyRegistration` that fit pose and shape jointly, before unposing."""
_METRIC_NAMES = ("surface_mm", *(f"{name.rpartition('_')[0]}_percent" for name in MEASUREMENT_NAMES))


def run_body_study(
    training_count: int, test_count: int, pose_count: int, seed: int, show_progress: Callable[..., Iterable]
) -> StudyResults:
    """Learn a body model from `training_count` simulated subjects, and measure its errors on `test_count` others.

    Each subject is imaged in `pose_count` poses.
    """
    initial_model = BodyModel.load()
    rng = np.random.default_rng(seed)
    subjects = list(islice(simulate_cohort(initial_model, pose_count, seed), training_count + test_count))
    observations = [subject.simulate_frames(rng) for subject in show_progress(subjects, "simulating")]
    test_set = list(zip(subjects, observations, strict=True))[training_count:]

    def evaluate_model(model: BodyModel, label: str, stage_count: int | None = None) -> Metrics:
        errors = [
            _measure_errors(model, subject, subject_observations, stage_count)
            for subject, subject_observations in show_progress(test_set, label)
        ]
        return dict(zip(_METRIC_NAMES, np.median(errors, axis=0).tolist(), strict=True))

    by_round = {"0": evaluate_model(initial_model, "initial model")}
    with TemporaryDirectory() as directory:
        learner = BodyModelLearner(initial_model, observations[:training_count], Path(directory, "run.npz"))
        list(show_progress(learner.run_round(), "round 0", training_count))
        for round_number in range(1, _ROUND_COUNT + 1):
            list(show_progress(learner.run_round(), f"round {round_number}", 2 * training_count))
            learned_model = learner.build_model()
            by_round[str(round_number)] = evaluate_model(learned_model, "test subjects")
    learned_errors = by_round[str(_ROUND_COUNT)]
    by_component_count = {
        str(count): evaluate_model(_truncate_shape_space(learned_model, count), f"{count} components")
        for count in _TRUNCATED_COMPONENT_COUNTS
    }
    joint_fit_errors = evaluate_model(initial_model, "joint fit", _JOINT_FIT_STAGE_COUNT)
    return {
        "round": by_round,
        "components": by_component_count | {str(SHAPE_COMPONENT_COUNT): learned_errors},
        "method": {"joint fit": joint_fit_errors, "unposing": by_round["0"], "learned model": learned_errors},
    }


def _truncate_shape_space(model: BodyModel, component_count: int) -> BodyModel:
    return replace(model, shapedirs=model.shapedirs * (np.arange(SHAPE_COMPONENT_COUNT) < component_count))


def _measure_errors(
    model: BodyModel, subject: CohortSubject, observations: Sequence[Observation], stage_count: int | None
) -> list[float]:
    """Register `model` to `observations` in `stage_count` stages, or in all, and return the `_METRIC_NAMES`."""
    registration = BodyRegistration(model, observations)
    list(islice(registration.run_stages(), stage_count))
    surface_errors_mm = [
        np.median(_compute_plane_distances_mm(1000 * model.vertices(smpl), model.f, observation.surface.points_mm))
        for observation, smpl in zip(registration.observations, registration.poses, strict=True)
        if observation.surface
    ]
    measurements = measure_shape(model, 1000 * model.compute_shaped_vertices(registration.betas))
    true_measurements = measure_shape(subject.body, 1000 * subject.body.v_template)
    return [float(np.mean(surface_errors_mm)), *100 * np.abs(measurements / true_measurements - 1)]


def _compute_plane_distances_mm(vertices_mm: np.ndarray, faces: np.ndarray, points_mm: np.ndarray) -> np.ndarray:
    """Return each point's distance to the tangent plane at its nearest vertex, which excludes the vertex spacing."""
    surface = compute_mesh_surface(vertices_mm, faces)
    nearest_indices = surface.tree.query(points_mm)[1]
    return np.abs(np.sum((points_mm - vertices_mm[nearest_indices]) * surface.normals[nearest_indices], axis=1))


def draw_study(results: StudyResults, path: Path) -> None:
    """Write to `path` one bar chart of the surface error for each variable in `results`."""
    figure = Figure((10, 3), layout="constrained")
    for axes, (variable, metrics_by_value) in zip(figure.subplots(1, 3, sharey=True), results.items(), strict=True):
        errors_mm = [metrics["surface_mm"] for metrics in metrics_by_value.values()]
        axes.bar_label(axes.bar(list(metrics_by_value), errors_mm), fmt="%.2f")
        axes.set(xlabel=variable, ymargin=0.12)
    figure.supylabel("surface error, mm", fontsize="medium")
    figure.suptitle("Unseen shapes of a simulated cohort")
    figure.savefig(path, dpi=100)
