"""Export of a body model in the file layout that the smplx library loads."""

import pickle
from pathlib import Path

from ....tracker.body.model import BodyModel
from ...io.output_files import open_atomic

SMPLX_MODEL_FILE = Path("smpl", "SMPL_NEUTRAL.pkl")
"""The file that `smplx.create(DIRECTORY)` reads, relative to DIRECTORY."""
_SMPL_ARRAY_NAMES = "v_template", "f", "shapedirs", "posedirs", "J_regressor", "weights", "kintree_table"


def write_smplx_model(body: BodyModel, path: Path) -> None:
    """Write the SMPL arrays of `body` to `path` as a pickled dictionary."""
    with open_atomic(path, "wb", is_private=False) as file:
        pickle.dump({name: getattr(body, name) for name in _SMPL_ARRAY_NAMES}, file, protocol=4)
