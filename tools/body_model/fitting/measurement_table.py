"""A subject's measurements with their expected ranges and flags, as `measure` and the report present them."""

from collections.abc import Iterator
from typing import Any

from .biometry import compute_expected_ranges, measure_subject
from .registration import BodyRegistration

MEASUREMENT_COLUMNS = "measurement", "value", "SD over volumes", "expected", "comment"
_UNAVAILABLE_REASONS = {
    "body_length_mm": "the fitted model does not match the masks at the crown and the soles",
    "head_circumference_mm": "the fitted model matches the masks on under half of the contour",
    "abdominal_circumference_mm": "the fitted model matches the masks on under half of the contour",
    "femur_length_mm": "no hip was detected together with its knee",
    "body_volume_ml": "the fitted model matches the masks on under half of a contour or of the surface",
}
_FEMUR_LENGTH_WARNING = (
    "Femur length is measured between joint centres, so it exceeds the ultrasound measurement. Never plot it on an"
    " ultrasound growth chart."
)


class MeasurementTable:
    """The measurements of one fetus, compared with the ranges that are expected at its age."""

    def __init__(self, registration: BodyRegistration, weeks: float | None) -> None:
        """Measure the completed `registration`. Without the gestational age `weeks`, there are no expected ranges."""
        observations = registration.observations
        self._weeks = weeks
        self._measurements = measure_subject(registration)
        self._expected_ranges = compute_expected_ranges(weeks) if weeks else {}
        self._has_masks = any(observation.surface for observation in observations)
        self._volume_count = len(observations)
        self._corrupted_count = sum(observation.is_motion_corrupted for observation in observations)

    def list_flags(self, name: str) -> list[str]:
        """Return the reasons to doubt the measurement `name`. The list is empty if it was not measured."""
        measurement = self._measurements[name]
        if measurement is None:
            return []
        low, high = self._expected_ranges.get(name, (measurement.value, measurement.value))
        conditions = {
            "below the expected range": measurement.value < low,
            "above the expected range": measurement.value > high,
            "motion-corrupted": 2 * self._corrupted_count >= self._volume_count,
        }
        return [flag for flag, applies in conditions.items() if applies]

    def format_rows(self) -> Iterator[tuple[str, ...]]:
        """Yield the cells of each measurement, in the order of `MEASUREMENT_COLUMNS`."""
        for name, measurement in self._measurements.items():
            label, _, unit = name.replace("_", " ").rpartition(" ")
            limits = self._expected_ranges.get(name)
            expected = f"{limits[0]:.0f} to {limits[1]:.0f} {unit}" if limits else ""
            if measurement:
                sd = "" if measurement.sd is None else f"{measurement.sd:.1f} {unit}"
                yield label, f"{measurement.value:.1f} {unit}", sd, expected, ", ".join(self.list_flags(name))
            else:
                has_input = self._has_masks or name == "femur_length_mm"
                reason = _UNAVAILABLE_REASONS[name] if has_input else "requires images or masks"
                yield label, "not measured", "", expected, reason

    def format_note(self) -> str:
        """Return the sentences that state the age, the number of volumes and the limits of the measurements."""
        age = (
            f"The expected ranges contain 95% of the default body model's shapes at {self._weeks:.1f} weeks. They are"
            " not clinical reference ranges."
            if self._weeks
            else "The gestational age is unknown; pass --weeks for the expected ranges."
        )
        volumes = f"Volumes measured: {self._volume_count}"
        if self._corrupted_count:
            volumes += f", of which {self._corrupted_count} motion-corrupted"
        return f"{age} {volumes}. {_FEMUR_LENGTH_WARNING}"

    def serialize_fields(self) -> dict[str, Any]:
        """Return the age, and each measurement by name or None if it was not measured, as JSON-serializable data."""
        fields: dict[str, Any] = {"gestational_weeks": self._weeks}
        for name, measurement in self._measurements.items():
            comparison = {"expected_range": self._expected_ranges.get(name), "flags": self.list_flags(name)}
            fields[name] = measurement._asdict() | comparison if measurement else None
        return fields
