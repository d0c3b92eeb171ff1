"""The `learn-body` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..io.output_files import check_output_paths
from .console import show_progress, stderr
from .options import BodyModelFile, Force


def run_learn_body(
    cohort: Annotated[
        Path, Argument(help="A directory with one subdirectory per subject, each with a keypoint file and masks.")
    ],
    out: Annotated[Path, Option(help="The .npz file to write. An interrupted run resumes from its checkpoint.")],
    rounds: Annotated[
        int,
        Option(
            min=1,
            help="The number of rounds. Each updates the poses, blend shapes, keypoint regressor and subject shapes.",
        ),
    ] = 3,
    body: BodyModelFile = None,
    force: Force = False,
) -> None:
    """Learn a body model's shape space from a cohort's keypoints and masks."""
    from ...tracker.body.model import BodyModel
    from ..body_model.fitting.learning import BodyModelLearner
    from ..body_model.fitting.observations import read_subject

    check_output_paths(out, force=force, inputs=[body])
    subject_directories = sorted(
        path for path in cohort.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX"))
    )
    initial_body = BodyModel.load(body)
    subjects = [read_subject(directory) for directory in show_progress(subject_directories, "reading")]
    learner = BodyModelLearner(initial_body, subjects, out.with_name(f"{out.name}.checkpoint"))
    if learner.last_completed_round >= 0:
        stderr.print(f"resuming after round {learner.last_completed_round}")
    for round_index in range(learner.last_completed_round + 1, rounds + 1):
        steps_per_subject = 1 if round_index == 0 else 2
        list(show_progress(learner.run_round(), f"round {round_index}", steps_per_subject * len(subjects)))
    learner.build_model().save(out)
    print(f"wrote a body model learned from {len(subjects)} subjects to {out}; use it with --body")
