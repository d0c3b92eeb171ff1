"""The `compare` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..io.output_files import check_output_paths
from .console import print_metrics_table, show_progress
from .options import MOTION_HELP, EasySimulation, Force


def run_compare(
    models: Annotated[list[Path], Argument(help="Model directories written by `train`.")],
    motion: Annotated[
        Path, Option(help=f"{MOTION_HELP} The series that no model was trained on drive the simulation.")
    ],
    out: Annotated[Path, Option(help="The JSON file to write.")],
    fetuses: Annotated[
        int, Option(min=1, help="Number of fetuses simulated from each keypoint series, with one volume each.")
    ] = 8,
    clear: EasySimulation = False,
    force: Force = False,
) -> None:
    """Compare networks on the same simulated volumes, each with and without the Markov random field."""
    import numpy as np

    from ...tracker import load_tracker
    from ...tracker.image.bias_field import correct_bias_field
    from ...tracker.image.image import Image
    from ...tracker.image.network_grid import resample_network_input
    from ..evaluation.mrf_ablation import DECODING_METHODS, measure_decoding_errors, summarize_by_class
    from ..io.labels.joint_coord import read_held_out_motions
    from ..simulation.series import AcquisitionProtocol, SimulatedSeries
    from ..simulation.tissues import HIGH_CONTRAST_RANGES, TRAINING_RANGES

    check_output_paths(out, force=force, inputs=[motion, *models])
    trackers = [load_tracker(model, "openvino", allow_failed_self_test=True) for model in models]
    held_out_motions = read_held_out_motions(motion, [tracker.manifest for tracker in trackers])
    protocol = AcquisitionProtocol(tissue_ranges=HIGH_CONTRAST_RANGES if clear else TRAINING_RANGES)
    errors_mm = []  # (volumes, models x decoding methods, 16)
    for seed, recorded in enumerate(show_progress(held_out_motions * fetuses, "simulated volumes")):
        series = SimulatedSeries(len(recorded.keypoints_mm), seed, recorded.weeks, recorded.keypoints_mm, protocol)
        frame_index = int(np.random.default_rng(seed).integers(len(series)))
        volume, truth_mm = series.acquire_volume(frame_index, np.zeros(3))
        image = resample_network_input(correct_bias_field(Image(volume.data, volume.lps_from_voxel)))
        errors_by_model = [measure_decoding_errors(tracker, image, series.weeks, truth_mm) for tracker in trackers]
        errors_mm.append(np.concatenate(errors_by_model))
    names = [f"{model} {method}" for model in models for method in DECODING_METHODS]
    errors_by_name = zip(names, np.swapaxes(errors_mm, 0, 1), strict=True)
    results = {name: summarize_by_class(errors) for name, errors in errors_by_name}
    for metric in results[names[0]]:
        print_metrics_table(metric, {name: result[metric] for name, result in results.items()})
    out.write_text(json.dumps({"version": 1, "volumes": len(errors_mm), "errors": results}, indent=1))
