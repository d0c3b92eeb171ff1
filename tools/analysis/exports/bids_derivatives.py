"""The top-level files that make an output directory a BIDS derivative data set."""

import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from ....proto import Refused
from ...io.bids_names import DESCRIPTION_FILE_NAME
from ...io.output_files import open_atomic

# The outputs for which BIDS defines no file type.
_IGNORED_PATTERNS = "*_poses*", "*_xfm", "*_timeseries.*", "*.partial"


def write_dataset_description(output_directory: Path) -> None:
    """Create `output_directory` with its `dataset_description.json` and `.bidsignore`.

    Raise `Refused` if it already contains a description that fetaltrack did not write.
    """
    description_path = output_directory / DESCRIPTION_FILE_NAME
    if description_path.exists() and b'"fetaltrack"' not in description_path.read_bytes():
        raise Refused(
            f"--out {output_directory} is another BIDS data set; choose a directory such as derivatives/fetaltrack"
        )
    description = {
        "Name": "Fetal poses",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "fetaltrack", "Version": version("fetaltrack")}],
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    _write_shared_file(description_path, json.dumps(description, indent=1))
    ignore_path = output_directory / ".bidsignore"
    existing_patterns = ignore_path.read_text("utf-8").splitlines() if ignore_path.exists() else []
    _write_shared_file(ignore_path, "\n".join(dict.fromkeys([*existing_patterns, *_IGNORED_PATTERNS])) + "\n")


def _write_shared_file(path: Path, text: str) -> None:
    """Make `text` the contents of `path`, which other tasks of a job array may be writing with the same text."""
    if not (path.exists() and path.read_bytes() == text.encode()):
        # The partial file is missing if another task has already renamed it.
        with suppress(FileNotFoundError), open_atomic(path, is_private=False) as file:
            file.write(text)
