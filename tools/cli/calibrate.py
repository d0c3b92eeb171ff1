"""The `calibrate` command."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ...proto import Refused
from ..io.output_files import open_atomic
from .console import print_metrics_table, show_progress
from .options import EngineName, LabelsFile, ScansDirectory

if TYPE_CHECKING:
    from ...tracker.manifest import Manifest
    from ..io.labels.landmarks import LabelledScan


def run_calibrate(
    model: Annotated[Path, Option(help="The model directory whose manifest.json is rewritten.")],
    scans: ScansDirectory = None,
    labels: LabelsFile = None,
    fetuses: Annotated[int, Option(min=0, help="Number of simulated fetuses, for the keypoint confidence.")] = 100,
    navigators: Annotated[
        int, Option(min=0, help="Number of degraded copies of each scan, for the head network's predicted errors.")
    ] = 12,
    series: Annotated[
        int, Option(min=0, help="Number of series of a rotating head from each scan, for the registration.")
    ] = 2,
    engine: EngineName = "auto",
    dry_run: Annotated[bool, Option("--dry-run", help="Print the new calibration without writing it.")] = False,
    force: Annotated[bool, Option("--force", help="Allow --model to be the default model.")] = False,
) -> None:
    """Refit a model's keypoint confidence, head uncertainty and thresholds, and write them to its manifest."""
    from ...tracker import load_tracker
    from ...tracker.manifest import DEFAULT_MODEL_DIRECTORY, MANIFEST_FILE, Manifest
    from ..evaluation.calibration.model import ModelCalibrator

    if labels and not scans:
        raise Refused("--labels requires --scans")
    manifest = Manifest.load(model)
    if model.samefile(DEFAULT_MODEL_DIRECTORY) and not (force or dry_run):
        raise Refused(f"--model {model} is the default model; calibrate a copy of it, or pass --force")
    if not (dry_run or os.access(model, os.W_OK)):
        raise Refused(f"--model {model} is not writable; calibrate a copy of it")
    held_out_scans = _read_held_out_scans(scans, labels, manifest) if scans else []

    # A miscalibrated model can fail the self-test, and is the one that needs this command.
    calibrator = ModelCalibrator(load_tracker(model, engine, allow_failed_self_test=True))
    for index in show_progress(range(fetuses), "simulated fetuses"):
        calibrator.add_simulated_fetus(index)
    for index, scan in enumerate(show_progress(held_out_scans, "held-out scans")):
        calibrator.add_scan(scan, index, navigators, series)
    result = calibrator.fit_manifest()

    for name, fit in result.fits.items():
        before = asdict(getattr(manifest, name)) | fit.metrics_before
        print_metrics_table(name, {"before": before, "after": asdict(fit.calibration) | fit.metrics_after})
    for name, reason in result.skip_reasons.items():
        print(f"{name} is unchanged: {reason}")
    if not result.fits:
        raise Refused(f"there are too few samples to fit any entry, so {model / MANIFEST_FILE} is unchanged")
    if not dry_run:
        with open_atomic(model / MANIFEST_FILE, is_private=False) as file:
            file.write(result.manifest.to_json())
        print(f"wrote {model / MANIFEST_FILE}")


def _read_held_out_scans(directory: Path, labels: Path | None, manifest: Manifest) -> list[LabelledScan]:
    """Return the labelled scans in `directory` of the exams that the model of `manifest` was not trained on."""
    from ..io.labels.datasets import read_labelled_scans

    scans = read_labelled_scans(directory, labels)
    training_exams = manifest.find_training_exams(scans, manifest.real_exams)
    held_out_scans = [scan for scan in scans if scan.exam not in training_exams]
    if not held_out_scans:
        raise Refused(f"the weights were trained on every exam in --scans {directory}; pass scans of other exams")
    print(f"{len(held_out_scans)} of {len(scans)} scans are held out from training, and are used")
    return held_out_scans
