"""Annotated types and help texts of the options and arguments that several commands accept."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ...engines import MAX_SYMMETRY_COUNT
from ...engines.runtimes.registry import ENGINES

# Image input
SERIES_HELP = "A NIfTI file or directory, a DICOM directory, an MRD file, or a recording."
SeriesName = Annotated[str | None, Option(help="The series name to use in messages, instead of the file name.")]
SeriesNumber = Annotated[
    int | None,
    Option(help="The series to read if the input has several: its DICOM or MRD number, or else its position from 1."),
]
RepetitionTime = Annotated[
    float | None, Option(min=0.001, help="The time between volumes in seconds. Overrides the input's times.")
]
ParticipantLabels = Annotated[
    list[str] | None,
    Option(help="Process only this BIDS subject or top-level directory. Can be repeated, or list several with commas."),
]
OneSeries = Annotated[
    bool | None,
    Option(
        "--one-series/--separate",
        help="Treat the files in a directory as time points of one series, or as separate series."
        " By default they are one series if all are 3D and have the same grid.",
    ),
]
GestationalWeeks = Annotated[
    float | None, Option(help="The gestational age in weeks. Without it, the size of the fetus is estimated.")
]
PatientPosition = Annotated[
    str | None, Option(help="The DICOM patient position, such as HFS or HFDL. Overrides the input's value.")
]
Isocentre = Annotated[
    tuple[float, float, float] | None, Option(help="The isocentre in LPS millimetres. Overrides the input's value.")
]
MasksPath = Annotated[
    Path | None, Option(help="One body mask per time point: a 4D NIfTI file, or a directory of 3D NIfTI files.")
]

# Labels and keypoint series
SCANS_HELP = "A directory of labelled real scans: NIfTI files with landmarks.csv, or fetal-pose subject directories."
MOTION_HELP = "A directory of real keypoint series: .mat files with series.csv."
ScansDirectory = Annotated[Path | None, Option(help=SCANS_HELP)]
LabelsFile = Annotated[Path | None, Option(help="A label table to use instead of the scans' landmarks.csv.")]
HoldOutMotion = Annotated[str, Option(help="Comma-separated exams to exclude from the keypoint series.")]
KeypointSeries = Annotated[
    Path,
    Argument(help="A .mat file with joint_coord from the fetal-pose tools, or a .jsonl or .csv file from `replay`."),
]

# Output
PosesOutputFile = Annotated[Path, Option(help="The JSON Lines file to write, with one pose message per line.")]
Force = Annotated[bool, Option("--force", help="Replace existing output.")]

# Tracker
ModelDirectory = Annotated[
    Path | None, Option(help="A model directory written by `train`, to use instead of the default model.")
]
BodyModelFile = Annotated[Path | None, Option(help="A body model (.npz) to use instead of the default one.")]
EngineName = Annotated[str, Option(help=f"The inference engine: auto, {', '.join(ENGINES)}.")]
SymmetryCount = Annotated[
    int,
    Option(
        min=1,
        max=MAX_SYMMETRY_COUNT,
        help="Average the keypoint network over this many orientations of each volume, for more reliable limbs.",
    ),
]
LookAhead = Annotated[
    bool,
    Option("--look-ahead", help="Revise elbows, wrists, knees and ankles from later volumes where they are still."),
]
PlanFile = Annotated[Path | None, Option(help="A slice plan in TOML.")]

# Simulation
Seed = Annotated[int, Option(min=0, help="The random seed, which determines the fetus, the mother and the scanner.")]
VolumeShape = Annotated[tuple[int, int, int], Option(help="The number of voxels along i, j and k.")]
VoxelMm = Annotated[tuple[float, float, float], Option(help="The voxel size in millimetres along i, j and k.")]
KeypointsFile = Annotated[
    Path | None,
    Option(help="A .mat keypoint series that drives the simulated motion. Frames with gross errors are skipped."),
]
EasySimulation = Annotated[
    bool,
    Option("--clear", help="Simulate an easier task for comparing networks: one contrast and clearly visible joints."),
]

# Connections
VolumesAddress = Annotated[str, Option(help="The address at which the daemon receives volumes.")]
Timeout = Annotated[float, Option(min=0, max=86400, help="The time in seconds to wait for the daemon.")]
ClientKeysDirectory = Annotated[
    Path | None, Option(help="This client's key directory, written by `keys`. Required if the daemon uses --keys.")
]
AllowedAddresses = Annotated[
    list[str] | None, Option(help="An IP address or network that may connect to the plain TCP port. Can be repeated.")
]
Insecure = Annotated[bool, Option("--insecure", help="Allow ports on non-loopback addresses without access control.")]
