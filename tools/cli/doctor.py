"""The `doctor` command, which checks a scanner export or the installed inference engines."""

from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from timeit import repeat
from typing import Annotated

from typer import Argument

from ...proto import Refused
from .options import ModelDirectory


def run_doctor(
    path: Annotated[Path | None, Argument(help="A scanner export or any other stored series.")] = None,
    model: ModelDirectory = None,
) -> None:
    """Check the series in PATH for missing metadata and for a fetus. Without PATH, test every inference engine."""
    if path:
        _check_export(path, model)
    else:
        _check_engines(model)


def _check_export(path: Path, model_directory: Path | None) -> None:
    from ...tracker import load_tracker
    from ...tracker.manifest import DEFAULT_MODEL_DIRECTORY, Manifest
    from ..scanner.export_diagnosis import diagnose_export

    manifest = Manifest.load(model_directory or DEFAULT_MODEL_DIRECTORY)
    lines, has_supported_series = diagnose_export(path, manifest, cache(partial(load_tracker, model_directory)))
    print(*lines, sep="\n")
    if not has_supported_series:
        raise Refused(f"{path} contains no series that can be tracked")


def _check_engines(model_directory: Path | None) -> None:
    """Load each engine, and print its fastest of three inference times or the reason that it cannot be loaded."""
    import numpy as np

    from ...engines.runtimes.registry import AUTO_ENGINE_ORDER, ENGINES
    from ...tracker import load_tracker

    print(", ".join(f"{package} {version(package)}" for package in ("fetaltrack", "numba", "openvino", "pyzmq")))
    image = np.ones((80, 120, 120), np.float32)
    working_engines = []
    for name in ENGINES:
        try:
            tracker = load_tracker(model_directory, name)
        except Refused as error:
            print(f"{name:17} no: {error}")
            continue
        inference_ms = 1000 * min(repeat(partial(tracker.engine.infer, image), number=1, repeat=3))
        print(f"{name:17} ok: {tracker.engine.name} processes 120 x 120 x 80 voxels in {inference_ms:.1f} ms")
        working_engines.append(name)
    auto_engines = [name for name in AUTO_ENGINE_ORDER if name in working_engines]
    if not auto_engines:
        raise Refused("none of the engines that --engine auto tries can be loaded; see the reasons above")
    print(f"--engine auto selects {auto_engines[0]}")
