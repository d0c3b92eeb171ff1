"""Message types, their limits, coordinate transforms, and the client for sequence-side programs."""

from .addresses import CONTROL_ADDRESS, POSES_ADDRESS, VOLUMES_ADDRESS
from .client import Sender, Subscriber, send_control
from .control import Control, Plan
from .errors import (
    AddressError,
    EngineError,
    FileFormatError,
    InvalidMessageError,
    InvalidVolumeError,
    KeyFileError,
    Refused,
    VolumeOrderError,
)
from .keypoints import KEYPOINTS
from .pose import Error, HeadMotion, Part, Pose, Smpl, Status
from .prescription import Geometry, Prescription
from .slice_image import SliceImage
from .volume import Volume

__all__ = [
    "CONTROL_ADDRESS", "KEYPOINTS", "POSES_ADDRESS", "VOLUMES_ADDRESS", "AddressError", "Control", "EngineError",
    "Error", "FileFormatError", "Geometry", "HeadMotion", "InvalidMessageError", "InvalidVolumeError", "KeyFileError",
    "Part", "Plan", "Pose", "Prescription", "Refused", "Sender", "SliceImage", "Smpl", "Status", "Subscriber",
    "Volume", "VolumeOrderError", "send_control",
]  # fmt: skip
