"""The `meshes` command."""

from pathlib import Path
from typing import Annotated, Literal

from numpy import ndarray
from typer import Argument, Option

from ...proto import Refused
from ..io.output_files import check_output_paths, open_atomic
from .console import show_progress
from .options import BodyModelFile, Force

_UNITS_PER_METRE = {"glb": 1, "ply": 1000}


def run_meshes(
    poses: Annotated[Path, Argument(help="A JSON Lines pose file written by `replay` or `fit`.")],
    out: Annotated[Path, Option(help="The output directory.")],
    mesh_format: Annotated[
        Literal["glb", "ply"], Option("--format", help="The file format. GLB is in metres, and PLY in millimetres.")
    ] = "glb",
    body: BodyModelFile = None,
    force: Force = False,
) -> None:
    """Export the mesh of each pose in LPS, named by its line index, and the last pose's shape in the T-pose.

    The body model is also written, so that `smplx.create` can load the output directory.
    """
    from trimesh import Trimesh

    from ...tracker.body.model import BodyModel
    from ..analysis.exports.smplx_model import SMPLX_MODEL_FILE, write_smplx_model
    from ..io.poses import read_poses

    body_model = BodyModel.load(body)
    pose_list = list(read_poses(poses))
    if {pose.body_fingerprint for pose in pose_list if pose.smpl} - {None, body_model.fingerprint}:
        raise Refused(f"{poses} was fitted with another body model; pass that model's file with --body")
    smpl_by_path = {
        out / f"{line_index:05d}.{mesh_format}": pose.smpl for line_index, pose in enumerate(pose_list) if pose.smpl
    }
    if not smpl_by_path:
        raise Refused(f"{poses} has no pose with smpl parameters, so there is no mesh to export")
    canonical_path = out / f"canonical.{mesh_format}"
    check_output_paths(*smpl_by_path, canonical_path, out / SMPLX_MODEL_FILE, force=force, inputs=[poses, body])

    def write_mesh(vertices_m: ndarray, path: Path) -> None:
        with open_atomic(path, "wb", is_private=False) as file:
            Trimesh(_UNITS_PER_METRE[mesh_format] * vertices_m, body_model.f, process=False).export(file, mesh_format)

    for path, smpl in show_progress(smpl_by_path.items(), "exporting"):
        write_mesh(body_model.vertices(smpl), path)
    last_smpl = next(reversed(smpl_by_path.values()))
    write_mesh(body_model.compute_shaped_vertices(last_smpl.betas), canonical_path)
    write_smplx_model(body_model, out / SMPLX_MODEL_FILE)
    print(f"wrote {len(smpl_by_path)} posed meshes, {canonical_path.name} and {SMPLX_MODEL_FILE} to {out}")
