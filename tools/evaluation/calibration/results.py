"""What every fit of a calibration entry returns or raises."""

from typing import NamedTuple

from ..scores import Metrics


class InsufficientDataError(Exception):
    """The samples do not determine a calibration entry, which must then keep its value. The message says why."""


class FitResult[Calibration](NamedTuple):
    """A fitted calibration entry, with the same metrics of its samples under the previous entry and under this one."""

    calibration: Calibration
    metrics_before: Metrics
    metrics_after: Metrics
