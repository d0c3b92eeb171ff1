"""The file naming rules of BIDS, and the names of fetaltrack's own output files."""

import re
from pathlib import Path

DESCRIPTION_FILE_NAME = "dataset_description.json"
# An image is at most this many directories below the root of its data set: sub-X/ses-Y/func.
_MAX_DATASET_DEPTH = 3
_EXPORTED_IMAGE_PATTERN = re.compile(
    r"_(desc-body_probseg|desc-brain_mask|space-head_desc-preproc_bold)\.(nii\.gz|json)$"
)


def parse_entities(file_name: str) -> dict[str, str]:
    """Return the `key-value` pairs of `file_name`, such as {"sub": "01", "run": "2"} for sub-01_run-2_bold.nii."""
    return dict(re.findall(r"(?:^|_)([a-z]+)-([0-9A-Za-z+]+)(?=[_.]|$)", file_name))


def normalize_label(label: str) -> str:
    """Return the subject, session or run `label` without its BIDS prefix and, if numeric, without leading zeros."""
    label = re.sub(r"^(sub|ses)-", "", label.strip(), flags=re.IGNORECASE)
    return label.lstrip("0") or "0" if label.isdecimal() else label


def is_exported_image(path: Path) -> bool:
    """Return True if `path` has the name of a mask or a motion-corrected series from `replay`, or of its sidecar."""
    return bool(_EXPORTED_IMAGE_PATTERN.search(path.name))


def is_raw_dataset(path: Path) -> bool:
    """Return True if `path` is the root of a BIDS data set that is not a derivative."""
    description_path = path / DESCRIPTION_FILE_NAME
    # A text search also classifies a description that is not valid JSON.
    is_derivative_pattern = rb'"DatasetType"\s*:\s*"derivative"'
    return description_path.is_file() and not re.search(is_derivative_pattern, description_path.read_bytes())


def find_dataset_root(image_path: Path) -> Path | None:
    """Return the root directory of the BIDS data set that contains `image_path`, or None if there is none."""
    subject_directory_name = f"sub-{parse_entities(image_path.name).get('sub')}"
    for directory in image_path.absolute().parents[:_MAX_DATASET_DEPTH]:
        if directory.name == subject_directory_name and (directory.parent / DESCRIPTION_FILE_NAME).is_file():
            return directory.parent
    return None
