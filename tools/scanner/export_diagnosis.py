"""The report of `fetaltrack doctor PATH`: the series in a scanner export, and the metadata that each one lacks."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from ...proto import Refused, Volume
from ...proto.causes import format_reason
from ...tracker import Tracker
from ...tracker.manifest import Manifest
from ..io.assembly.series_index import ExportedSeries, SeriesIndex
from ..io.assembly.volume_assembler import SkipCounter
from ..io.series import OverrideApplier, Overrides, SeriesSource, probe_input

_MAX_ERRORS_PER_SERIES = 5
# The number of volumes at the start of each series in which a head is searched for.
_MAX_TRACKED_VOLUMES = 5


def diagnose_export(path: Path, manifest: Manifest, get_tracker: Callable[[], Tracker]) -> tuple[list[str], bool]:
    """Return the lines of a report on `path`, and whether the model of `manifest` supports any series in it.

    `get_tracker` returns the tracker that searches for a fetus. It is called only for a supported series.
    """
    contents = probe_input(path)
    lines: list[str] = []
    titled_sources: list[tuple[str, SeriesSource]] = []
    if isinstance(contents, SeriesIndex):
        lines += [f"skipped {count}: {reason}" for reason, count in contents.skip_counter.counts.items()]
        lines += [f"error, {count} times: {error}" for error, count in Counter(map(str, contents.errors)).items()]
        for entries in contents.series:
            title = f"series {entries[0].image.series_number} {entries[0].image.description!r}"
            titled_sources.append((title, ExportedSeries(entries, [], SkipCounter())))
    else:
        titled_sources.append((path.name, contents))
    has_supported_series = False
    for title, source in titled_sources:
        first_volumes, volume_count, errors = _validate_series(source)
        lines.append(f"{title}: {volume_count} volumes")
        lines += [f"  error: {error}" for error in errors[:_MAX_ERRORS_PER_SERIES]]
        if not first_volumes:
            continue
        if cause := manifest.check_supported_range(first_volumes[0]):
            tracking = f"no pose will be valid, because {format_reason(cause)}"
        else:
            tracking = _describe_tracking(first_volumes, get_tracker())
            has_supported_series = True
        lines += [f"  {line}" for line in _describe_volume(first_volumes[0], tracking)]
    return lines, has_supported_series


def _validate_series(source: SeriesSource) -> tuple[list[Volume], int, list[Refused]]:
    """Read all of `source`, and return its first valid volumes, the number of valid volumes and the errors."""
    validator = OverrideApplier(Overrides())
    first_volumes: list[Volume] = []
    volume_count, errors = 0, []
    for raw_item in source:
        item = validator.apply_overrides(raw_item) if isinstance(raw_item, Volume) else raw_item
        if isinstance(item, Volume):
            if volume_count < _MAX_TRACKED_VOLUMES:
                first_volumes.append(item)
            volume_count += 1
        elif isinstance(item, Refused):
            errors.append(item)
    return first_volumes, volume_count, errors


def _describe_tracking(volumes: list[Volume], tracker: Tracker) -> str:
    """Return whether `tracker` finds a valid head in any of `volumes` and, if it does not, the commonest reason."""
    reasons = Counter[str | None]()
    for volume in volumes:
        tracker.reset()
        head = tracker.step(volume).head
        if head.valid:
            return f"ready; volume {volume.index} has a valid head"
        reasons[head.reason] += 1
    scope = "the first volume" if len(volumes) == 1 else f"the first {len(volumes)} volumes"
    return f"the geometry is supported, but there is no valid head in {scope}: {reasons.most_common(1)[0][0]}"


def _describe_volume(volume: Volume, tracking: str) -> Iterator[str]:
    """Yield one line each on the grid, the `tracking` result, the TR and the device coordinate system of `volume`."""
    yield "{} x {} x {} voxels of {:.3g} x {:.3g} x {:.3g} mm".format(*volume.data.shape, *volume.voxel_mm)
    yield f"tracking: {tracking}"
    yield f"TR: {volume.tr_s:g} s" if volume.tr_s else "TR: unknown, so the deadline is the interval between volumes"
    value_by_option = {"--patient-position": volume.patient_position, "--isocentre": volume.isocentre_lps_mm}
    if required_options := [option for option, value in value_by_option.items() if value is None]:
        yield f"device coordinate system: pass {' and '.join(required_options)}"
    else:
        yield f"device coordinate system: ready, {volume.patient_position}"
