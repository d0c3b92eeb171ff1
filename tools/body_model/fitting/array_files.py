"""Reading of arrays from the pickle, .npy and .npz files of SMPL-family models, without executing code from them."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from ....proto import FileFormatError


class _ArrayPlaceholder:
    """Replaces a chumpy array or a SciPy CSC matrix during unpickling, and stores only its pickled state."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.state = state

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        if "x" in self.state:  # the value of a chumpy array
            return np.asarray(self.state["x"])
        matrix = sparse.csc_array(tuple(self.state[key] for key in ("data", "indices", "indptr")), self.state["_shape"])
        matrix.check_format(full_check=True)  # `toarray` would write out of bounds if an index were invalid
        return matrix.toarray()


_RECONSTRUCT_ARRAY = np.empty(0).__reduce__()[0]
_ARRAY_FROM_BUFFER = np.empty(1).__reduce_ex__(5)[0]
# The globals that a pickle may reference, under their names in Python 2 and 3 and in NumPy 1 and 2.
_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): _RECONSTRUCT_ARRAY,
    ("numpy._core.multiarray", "_reconstruct"): _RECONSTRUCT_ARRAY,
    ("numpy.core.numeric", "_frombuffer"): _ARRAY_FROM_BUFFER,
    ("numpy._core.numeric", "_frombuffer"): _ARRAY_FROM_BUFFER,
    ("chumpy.ch", "Ch"): _ArrayPlaceholder,
    ("scipy.sparse.csc", "csc_matrix"): _ArrayPlaceholder,
    ("scipy.sparse._csc", "csc_matrix"): _ArrayPlaceholder,
    ("copy_reg", "_reconstructor"): lambda *_: _ArrayPlaceholder(),
    ("copyreg", "_reconstructor"): lambda *_: _ArrayPlaceholder(),
    ("_codecs", "encode"): str.encode,
    ("__builtin__", "set"): set,
    ("builtins", "set"): set,
    ("__builtin__", "object"): object,
    ("builtins", "object"): object,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Rejects every global that is not in `_ALLOWED_GLOBALS`."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it references {module}.{name}, but a body model may contain only arrays")
        return _ALLOWED_GLOBALS[module, name]


def read_model_arrays(path: Path, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Return the entries `keys` of the dictionary in `path` as float arrays, or raise `FileFormatError`."""
    with path.open("rb") as file:
        try:
            if path.suffix == ".npz":
                stored = np.load(file)
            elif path.suffix == ".npy":  # a NumPy header, then a pickled object array that contains the dictionary
                np.lib.format.read_magic(file)
                np.lib.format.read_array_header_1_0(file)
                stored = _RestrictedUnpickler(file, encoding="latin1").load().item()
            else:
                stored = _RestrictedUnpickler(file, encoding="latin1").load()
            return {key: np.array(stored[key], float) for key in keys}
        except KeyError as error:
            raise FileFormatError(
                f"{path} lacks the array {error}; pass an SMPL or SMIL file as the argument, and a fetal-SMPL file as"
                " --fetal"
            ) from error
        except Exception as error:  # a corrupt pickle can raise almost any exception type
            raise FileFormatError(f"{path} cannot be read: {error}") from error
