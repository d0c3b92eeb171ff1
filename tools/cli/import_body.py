"""The `import-body` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..io.output_files import check_output_paths
from .options import Force


def run_import_body(
    path: Annotated[Path, Argument(help="An SMPL or SMIL model file (.pkl or .npz) that you have a licence for.")],
    out: Annotated[Path, Option(help="The .npz file to write. The source's licence applies to it.")],
    fetal: Annotated[
        Path | None, Option(help="A fetal-SMPL .npy file, whose shapes replace those of the SMIL file.")
    ] = None,
    force: Force = False,
) -> None:
    """Convert a licensed SMPL, SMIL or fetal-SMPL file to a body model, without executing any code in it."""
    from ..body_model.fitting.smpl_import import import_body

    check_output_paths(out, force=force, inputs=[path, fetal])
    import_body(path, fetal).save(out)
    print(f"wrote {out}; use it with --body")
