"""The `fit` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from ...proto import Refused
from ...proto.limits import check_gestational_age
from ..io.output_files import check_output_paths
from .console import show_progress, stderr
from .options import BodyModelFile, Force, GestationalWeeks, KeypointSeries, MasksPath, PosesOutputFile, SeriesName

_SUPPORTED_EXPORT_FORMATS = {"csv", "mat", "smpl"}


def run_fit(
    keypoints: KeypointSeries,
    out: PosesOutputFile,
    masks: MasksPath = None,
    offline: Annotated[
        bool,
        Option(
            "--offline",
            help="Fit one shape to the entire series, and use later frames too. --masks and --shape-out imply this.",
        ),
    ] = False,
    shape_out: Annotated[
        Path | None, Option(help="Write a subject-specific body model to this .npz file, for `serve --body`.")
    ] = None,
    export: Annotated[str, Option(help="Comma-separated formats to write next to --out: csv, mat, smpl.")] = "",
    weeks: GestationalWeeks = None,
    series: SeriesName = None,
    body: BodyModelFile = None,
    force: Force = False,
) -> None:
    """Fit the body model to a keypoint series, and optionally to body masks."""
    from ...tracker.body.model import BodyModel
    from ..analysis.exports.result_writer import ResultWriter, parse_export_formats
    from ..body_model.fitting.fit_series import SMOOTHING_WARNING, build_registered_poses, fit_series
    from ..body_model.fitting.observations import read_observations
    from ..body_model.fitting.registration import BodyRegistration

    check_gestational_age(weeks)
    formats = parse_export_formats(export)
    if unsupported_formats := ", ".join(sorted(formats - _SUPPORTED_EXPORT_FORMATS)):
        raise Refused(
            f"cannot export {unsupported_formats}: without images there is no valid head pose or prescription;"
            " pass csv, mat or smpl to --export, or run `replay` on the images"
        )
    writer = ResultWriter(out, formats)
    body_model = BodyModel.load(body)
    series_name = series or keypoints.stem
    observations = read_observations(keypoints, masks)
    check_output_paths(*writer.paths, *filter(None, [shape_out]), force=force, inputs=[keypoints, masks, body])

    if offline or masks or shape_out:
        registration = BodyRegistration(body_model, observations, weeks)
        list(show_progress(registration.run_stages(), "registering"))
        poses = build_registered_poses(registration, observations, series_name)
        if shape_out:
            registration.build_subject_model().save(shape_out)
    else:
        poses = fit_series(body_model, show_progress(observations, "fitting"), series_name, weeks)

    body_fingerprint = body_model.fingerprint
    with writer:
        for pose, observation in zip(poses, observations, strict=True):
            annotated_pose = replace(
                pose,
                time_s=observation.time_s,
                gestational_weeks=weeks or observation.gestational_weeks,
                body_fingerprint=body_fingerprint,
            )
            writer.add_pose(annotated_pose, observation.lps_from_voxel)
        stderr.print(writer.finalize_outputs(), soft_wrap=True)
    stderr.print(f"note: {SMOOTHING_WARNING}", soft_wrap=True)
