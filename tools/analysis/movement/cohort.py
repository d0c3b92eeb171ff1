"""The cohort table, which has one row for each series."""

import logging
from collections.abc import Mapping
from typing import Any

from ...skeletons.pose_table import PoseTable
from .body_measures import MasksByPose, measure_body
from .statistics import compute_movement_statistics

log = logging.getLogger(__name__)

_LABEL_COLUMNS = "participant_id", "session", "task", "run"


def build_cohort_row(
    file_label: str, table: PoseTable, masks_by_pose: MasksByPose, cohort_columns: Mapping[str, str]
) -> dict[str, Any]:
    """Return the labels, movement statistics, body measurements and covariates of the series `table`.

    `cohort_columns` contains the labels and the covariates. A covariate with the name of another column is prefixed.
    """
    if table.is_fitted:
        log.warning("%s is from `fit`, which smooths motion, so its velocities are too low; use its input", file_label)
    row: dict[str, Any] = {"file": file_label, "series": table.series}
    row |= {name: cohort_columns.get(name) for name in _LABEL_COLUMNS}
    row |= compute_movement_statistics(table)
    row |= measure_body(table, masks_by_pose, [row["avg_length_femur_L"], row["avg_length_femur_R"]])
    covariates = {name: value or None for name, value in cohort_columns.items() if name not in _LABEL_COLUMNS}
    return row | {f"participant_{name}" if name in row else name: value for name, value in covariates.items()}


def convert_rows_to_columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return every column that any of `rows` has, with None in the rows that lack it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
