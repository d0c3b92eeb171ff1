"""The `learn-priors` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..io.output_files import check_output_paths
from .options import MOTION_HELP, Force, HoldOutMotion


def run_learn_priors(
    motion: Annotated[Path, Argument(help=MOTION_HELP)],
    out: Annotated[Path, Option(help="The body model file (.npz) to write.")],
    hold_out_motion: HoldOutMotion = "",
    force: Force = False,
) -> None:
    """Generate the body model, with bone lengths and a pose prior learned from keypoint series."""
    from ..body_model.template.build import build_body_model
    from ..io.labels.joint_coord import read_motions
    from ..io.tables import exclude_exams

    motions = exclude_exams(read_motions(motion), hold_out_motion)
    check_output_paths(out, force=force, inputs=[motion])
    build_body_model(motions).save(out)
    print(f"wrote a body model learned from {len(motions)} series to {out}")
