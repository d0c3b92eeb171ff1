"""The JSON sidecars that apply to a NIfTI file, by the inheritance principle of BIDS."""

import json
from pathlib import Path
from typing import Any

from ..bids_names import find_dataset_root, normalize_label, parse_entities
from ..errors import wrap_errors


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file `path`. Raise `FileFormatError` if it contains anything else."""
    with wrap_errors(f"{path} is not a JSON object"):
        return {**json.loads(path.read_bytes())}


def list_sidecars(image_path: Path, stem: str) -> list[Path]:
    """Return the JSON sidecars that apply to `image_path`, whose name without extension is `stem`.

    They are ordered by increasing precedence. Outside a BIDS data set, only the image's own sidecar applies.
    """
    own_sidecar = image_path.absolute().with_name(f"{stem}.json")
    inherited_sidecars = []
    if root := find_dataset_root(image_path):
        suffix = stem.rpartition("_")[2]
        entities = _normalize_entities(stem)
        for directory in reversed(own_sidecar.parents[: own_sidecar.parents.index(root) + 1]):
            candidates = [*directory.glob(f"{suffix}.json"), *directory.glob(f"[!.]*_{suffix}.json")]
            applicable = [path for path in candidates if _normalize_entities(path.name) <= entities]
            inherited_sidecars += sorted(applicable, key=lambda path: (len(parse_entities(path.name)), path.name))
    return [path for path in inherited_sidecars if path != own_sidecar] + [own_sidecar] * own_sidecar.exists()


def _normalize_entities(file_name: str) -> set[tuple[str, str]]:
    """Return the entities of `file_name`, with the index entities as numbers, so that run-1 equals run-01."""
    return {
        (key, normalize_label(value) if key in ("run", "echo") else value)
        for key, value in parse_entities(file_name).items()
    }
