"""The `measure` command."""

import json
from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Option

from ...proto import Refused
from ...proto.limits import check_gestational_age
from ..io.output_files import check_output_paths
from .console import show_progress, stderr, stdout
from .options import BodyModelFile, Force, KeypointSeries, MasksPath

_JSON_FORMAT_VERSION = 1


def run_measure(
    keypoints: KeypointSeries,
    masks: MasksPath = None,
    out: Annotated[Path | None, Option(help="Also write the measurements to this JSON file.")] = None,
    weeks: Annotated[
        float | None,
        Option(help="The gestational age in weeks, for the expected ranges. It overrides the input's age."),
    ] = None,
    body: BodyModelFile = None,
    force: Force = False,
) -> None:
    """Measure a fetus: body length, head and abdominal circumference, femur length and body volume."""
    from ...tracker.body.model import BodyModel
    from ..body_model.fitting.measurement_table import MEASUREMENT_COLUMNS, MeasurementTable
    from ..body_model.fitting.observations import check_body_model, read_observations
    from ..body_model.fitting.registration import BodyRegistration

    check_gestational_age(weeks)
    check_output_paths(*filter(None, [out]), force=force, inputs=[keypoints, masks, body])
    body_model = BodyModel.load(body)
    observations = read_observations(keypoints, masks)
    try:
        check_body_model(observations, body_model)
    except Refused as error:
        stderr.print(f"warning: measuring with {body or 'the default model'}, but {error}", soft_wrap=True)
    registration = BodyRegistration(body_model, observations)
    list(show_progress(registration.run_stages(), "registering"))
    measurements = MeasurementTable(registration, weeks or observations[0].gestational_weeks)

    table = Table(*MEASUREMENT_COLUMNS)
    for row in measurements.format_rows():
        table.add_row(*row)
    stdout.print(table, measurements.format_note())
    if out:
        out.write_text(json.dumps({"version": _JSON_FORMAT_VERSION, **measurements.serialize_fields()}, indent=1))
