"""The live path from a volume to a pose, the daemon that serves it, and the default model files."""

from .loading import load_tracker
from .poses import TrackingResult
from .tracker import Tracker

__all__ = ["Tracker", "TrackingResult", "load_tracker"]
