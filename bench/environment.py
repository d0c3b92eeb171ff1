"""The hardware, software versions and date that a benchmark report records."""

import os
import platform
import shutil
import subprocess
from datetime import UTC, datetime
from importlib.metadata import distributions, version
from pathlib import Path

from ..engines.runtimes.openvino_engine import get_cpu_name

# The packages whose versions are reported, if they are installed.
_PACKAGES = "fetaltrack", "numpy", "numba", "openvino", "onnxruntime", "onnxruntime-gpu", "tensorrt", "torch"


def describe_machine() -> dict[str, object]:
    """Return the report fields for the CPU, available cores, GPU, operating system and package versions."""
    installed_versions = {distribution.name: distribution.version for distribution in distributions()}
    package_versions = {name: installed_versions[name] for name in _PACKAGES if name in installed_versions}
    return {
        "cpu": get_cpu_name(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "gpu": _run_query("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"),
        "system": platform.platform(),
        "versions": {"python": platform.python_version()} | package_versions,
    }


def describe_build() -> dict[str, object]:
    """Return the report fields for the current time in UTC, fetaltrack's version, and its commit if it is known."""
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "release": version("fetaltrack"),
        "commit": _query_commit(),
    }


def _query_commit() -> str | None:
    """Return the commit of the checkout that is running, with the suffix -dirty if it has uncommitted changes."""
    checkout = Path(__file__).resolve().parents[1]
    if not (checkout / ".git").exists():
        return None
    return _run_query("git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")


def _run_query(*command: str) -> str | None:
    """Return the output of `command`, or None if its program is not installed or fails."""
    if not shutil.which(command[0]):
        return None
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout.strip() if result.returncode == 0 else None
