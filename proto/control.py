"""Slice plans and the `control` message."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from .errors import InvalidMessageError
from .limits import MAX_COORDINATE_MM
from .validation import FiniteFloat, Matrix4x4, Vector3, convert_fields

Orientation = Literal["axial", "transverse", "coronal", "sagittal", "follow"]
SliceOrder = Literal["ascending", "descending", "interleaved"]
PartName = Literal["head", "trunk"]
PhaseDirection = Literal["anatomy", "AP", "RL", "HF"]
"""Fixed in the target anatomy, or along the mother's anterior-posterior, right-left or head-foot axis."""
Confirmation = Literal["auto", "acknowledgement", "image"]
"""The evidence that a slice was acquired. With "auto", it is whichever of the two the sequence provides."""
HeaderGeometry = Literal["actual", "fixed_shifted", "fixed_rigid"]
"""In order: a volume's header gives its field of view; the header is constant, but the field of view is translated as
prescribed; the header is constant, but the field of view is translated and rotated as prescribed."""
Command = Literal["plan", "reference", "reset", "follow", "status"]
"""The commands that the control port accepts."""
RecordedCommand = Literal["next_slice", "require_acknowledgements", "acknowledge_slice", "reject_slice", "phantom"]
"""The commands that occur only in recordings, where they let a replay reproduce the daemon's state."""

MAX_SLICES = 512
MAX_STACKS = 64
# The settings that apply to the whole plan, which an entry of `Plan.stacks` therefore cannot override.
_SHARED_SETTINGS = "part", "series", "centre_navigator", "confirmation", "header_geometry", "stacks"
# A stack's name can be part of a file name.
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}")
# The type that lists the values of each enumerated plan field.
_FIELD_CHOICES = {
    "orientation": Orientation,
    "part": PartName,
    "order": SliceOrder,
    "phase_direction": PhaseDirection,
    "confirmation": Confirmation,
    "header_geometry": HeaderGeometry,
}
# Inclusive minimum and maximum of each numeric plan field.
_FIELD_RANGES = {
    "count": (1, MAX_SLICES),
    "thickness_mm": (0.1, 100),
    "gap_mm": (-50, 100),
    "spare_share": (0, 10),
    "slice_delay": (0, 1),
    "tolerance_mm": (0.1, 100),
    "tolerance_deg": (0.1, 90),
    "interleave": (2, MAX_SLICES),
    "margin_mm": (0, 100),
    "slice_delay_ms": (0, 60_000),
}
# Maximum magnitude of each component of `Plan.offset_mm`.
_MAX_OFFSET_MM = 300
# Maximum magnitude of each component of `Plan.tilt_deg`.
_MAX_TILT_DEG = 180


@dataclass(frozen=True, eq=False)
class Plan:
    """A stack of slices that is fixed relative to the fetal head or trunk, or several that are acquired in turn."""

    orientation: Orientation = "axial"
    """An anatomical plane, or "follow" to lock a stack that was prescribed in scanner coordinates to the fetus."""
    part: PartName = "head"
    """The target anatomy."""
    count: int = 30
    """The number of slices."""
    thickness_mm: FiniteFloat = 3.0
    gap_mm: FiniteFloat = 0.0
    """The gap between adjacent slices. A negative gap makes them overlap."""
    offset_mm: Vector3 | None = None
    """The offset of the stack's centre along the left, posterior and superior axes of `part`."""
    order: SliceOrder = "interleaved"
    lps_from_stack: Matrix4x4 | None = None
    """For orientation "follow": the read, phase and slice directions and the centre in volume `drawn_on_index`, as
    columns. The default is the geometry of the reference volume itself."""
    series: str | None = None
    """If set, the plan applies only to this series."""
    drawn_on_index: int | None = None
    """The index of the volume on which `lps_from_stack` was prescribed. There is no prescription without a valid
    pose in that volume. The default is the reference volume."""
    spare_share: FiniteFloat = 0.25
    """The reacquisition limit, as a fraction of `count`."""
    slice_delay: FiniteFloat = 0.4
    """The delay from a navigator to its slice, as a fraction of the interval between navigators."""
    tolerance_mm: FiniteFloat = 3.0
    """The maximum position error of an accepted slice."""
    tolerance_deg: FiniteFloat = 5.0
    """The maximum orientation error of an accepted slice."""
    name: str | None = None
    """Identifies the stack in poses, status messages and exports. The default is the orientation."""
    cover_brain: bool = False
    """If true, the number of slices that covers this fetus's brain replaces `count`."""
    margin_mm: FiniteFloat = 3.0
    """With `cover_brain`: the additional coverage on each side of the brain."""
    interleave: int = 2
    """For the order "interleaved": the step between consecutive slices, in slice positions."""
    tilt_deg: Vector3 | None = None
    """The stack's rotation about its centre, as a vector along the left, posterior and superior axes of `part`."""
    phase_direction: PhaseDirection = "anatomy"
    slice_delay_ms: FiniteFloat | None = None
    """The delay from a navigator to its slice. It replaces `slice_delay` if the volumes have times or a TR."""
    centre_navigator: bool = False
    """If true, the navigator is centred on `part`. Otherwise, `part` keeps its position in the reference volume."""
    confirmation: Confirmation = "auto"
    header_geometry: HeaderGeometry = "actual"
    stacks: tuple[dict[str, Any], ...] = ()
    """For several stacks: the settings in which each one differs from this plan, in acquisition order."""

    @cached_property
    def stack_plans(self) -> tuple[Plan, ...]:
        """A single-stack plan for each entry of `stacks`, or only this plan if `stacks` is empty."""
        return tuple(self._apply_overrides(index, entry) for index, entry in enumerate(self.stacks)) or (self,)

    @property
    def has_drawn_stack(self) -> bool:
        """True if any stack was positioned in scanner coordinates, with `lps_from_stack`."""
        return any(stack.lps_from_stack is not None for stack in self.stack_plans)

    @property
    def label(self) -> str:
        """The stack's `name`, or else its orientation."""
        return self.name or self.orientation

    @property
    def slice_offsets_mm(self) -> np.ndarray:
        """The (count,) offsets of the slices from the stack's centre along the slice axis, in acquisition order."""
        positions = np.arange(self.count) - (self.count - 1) / 2
        positions_by_order = {
            "ascending": positions,
            "descending": positions[::-1],
            "interleaved": positions[np.argsort(np.arange(self.count) % self.interleave, kind="stable")],
        }
        return positions_by_order[self.order] * (self.thickness_mm + self.gap_mm)

    @property
    def description(self) -> str:
        """A one-line summary of the plan, for the `status` message."""
        if self.stacks:
            return f"stacks on the {self.part}: {', '.join(stack.label for stack in self.stack_plans)}"
        slices = "slices as prescribed," if self.orientation == "follow" else f"{self.orientation} slices"
        if self.cover_brain:
            return f"{slices} of {self.thickness_mm:g} mm that cover the brain"
        return f"{self.count} {slices} of {self.thickness_mm:g} mm on the {self.part}"

    def __post_init__(self) -> None:
        for name, choices in _FIELD_CHOICES.items():
            _check_choice(name, getattr(self, name), get_args(choices))
        for name, (minimum, maximum) in _FIELD_RANGES.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise InvalidMessageError(f"{name} must be from {minimum} to {maximum}, not {value}")
        if self.thickness_mm + self.gap_mm <= 0:
            raise InvalidMessageError(
                f"thickness_mm ({self.thickness_mm:g}) and gap_mm ({self.gap_mm:g}) must add up to more than 0"
            )
        if self.offset_mm is not None and np.abs(self.offset_mm).max() > _MAX_OFFSET_MM:
            raise InvalidMessageError(f"each component of offset_mm must be within ±{_MAX_OFFSET_MM} mm")
        if self.lps_from_stack is not None:
            self._check_lps_from_stack(np.asarray(self.lps_from_stack))
        if self.tilt_deg is not None and not np.all(np.abs(self.tilt_deg) <= _MAX_TILT_DEG):
            raise InvalidMessageError(f"each component of tilt_deg must be within ±{_MAX_TILT_DEG}°")
        if self.name is not None and not _NAME_PATTERN.fullmatch(self.name):
            raise InvalidMessageError("name must be a letter or digit, then up to 31 letters, digits, '-' or '_'")
        if self.cover_brain and self.part != "head":
            raise InvalidMessageError(f"cover_brain requires part 'head', not '{self.part}'; set count instead")
        # Reading `stack_plans` also validates each entry of `stacks`.
        if len(self.stacks) > MAX_STACKS or not self.stack_plans:
            raise InvalidMessageError(f"stacks must have at most {MAX_STACKS} entries, not {len(self.stacks)}")

    def _apply_overrides(self, index: int, overrides: Mapping[str, Any]) -> Plan:
        """Return this plan with the settings `overrides`, which are entry `index` of `stacks`."""
        for name in _SHARED_SETTINGS:
            if name in overrides:
                raise InvalidMessageError(f"stacks[{index}] cannot set {name}, which applies to the whole plan")
        settings = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "stacks"}
        if not overrides.keys() <= settings.keys():
            raise InvalidMessageError(f"stacks[{index}] has a key that is not a setting of a plan")
        settings |= {name: value for name, value in overrides.items() if value is not None}
        settings |= {
            name: value.tolist() for name, value in settings.items() if isinstance(value, np.ndarray | np.generic)
        }
        try:
            return convert_fields(settings, Plan)
        except InvalidMessageError as error:
            raise InvalidMessageError(f"stacks[{index}]: {error}") from None

    def _check_lps_from_stack(self, matrix: np.ndarray) -> None:
        if self.orientation != "follow":
            raise InvalidMessageError(f"lps_from_stack requires orientation 'follow', not '{self.orientation}'")
        if self.series is None:
            raise InvalidMessageError("lps_from_stack needs series, so that it cannot apply to the next patient")
        axes = matrix[:3, :3]
        is_rigid = np.abs(matrix).max() < MAX_COORDINATE_MM and np.allclose(axes.T @ axes, np.eye(3), atol=1e-3)
        if not is_rigid or not np.array_equal(matrix[3], [0, 0, 0, 1]):
            raise InvalidMessageError(
                "lps_from_stack must have three orthogonal unit columns, a centre column, and the last row 0, 0, 0, 1"
            )


@dataclass(frozen=True, eq=False)
class Control:
    """A command to a running daemon."""

    command: Literal[Command, RecordedCommand]
    plan: Plan | None = None
    """For the command "plan": the new plan."""
    near_mm: Vector3 | None = None
    """For the command "follow": an LPS position near the brain of the twin to track."""
    serial: int | None = None
    """For the recorded commands "acknowledge_slice" and "reject_slice": the slice's `SliceAcquisition.serial`."""

    def __post_init__(self) -> None:
        if self.command not in get_args(RecordedCommand):
            _check_choice("command", self.command, get_args(Command))
        if (self.command == "plan") != (self.plan is not None):
            raise InvalidMessageError("plan is required for the command 'plan', and not allowed for other commands")
        if (self.command == "follow") != (self.near_mm is not None):
            raise InvalidMessageError(
                "near_mm is required for the command 'follow', and not allowed for other commands"
            )
        if self.near_mm is not None and not np.all(np.abs(self.near_mm) <= MAX_COORDINATE_MM):
            raise InvalidMessageError(f"each component of near_mm must be within ±{MAX_COORDINATE_MM:g} mm")


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidMessageError(f"{name} must be one of {', '.join(choices)}")
