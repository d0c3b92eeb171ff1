"""The output stage of every bridge, which sends navigator volumes and anatomical slices to the daemon."""

import logging
from collections.abc import Iterable
from threading import Lock

from ....proto import Refused, Sender, SliceImage, Volume
from ...io.assembly.scanner_image import ScannerImage, ScannerItem
from ...io.assembly.volume_assembler import SkipCounter, VolumeAssembler
from ...io.series import OverrideApplier, Overrides
from .slice_selector import SliceSelector

log = logging.getLogger(__name__)


class VolumeForwarder:
    """Assembles, validates and sends volumes and slices, and logs errors. All methods are thread-safe."""

    def __init__(self, sender: Sender, overrides: Overrides, description_filter: str | None) -> None:
        """Send volumes through `sender` with `overrides` applied. `description_filter` is the value of `--named`."""
        self._sender = sender
        self._override_applier = OverrideApplier(overrides)
        self._skip_counter = SkipCounter()
        self._assembler = VolumeAssembler(self._skip_counter, description_filter)
        self._slice_selector = SliceSelector()
        self._lock = Lock()

    def add_item(self, item: ScannerItem) -> None:
        """Process `item`: send a slice or the volumes that it completes, log an error, or count a skip reason."""
        with self._lock:
            if isinstance(item, str):
                self._skip_counter.count_skip(item)
            elif isinstance(item, ScannerImage):
                self._add_image(item)
            else:
                log.warning("%s", item)

    def flush_volumes(self, only_unknown_slice_count: bool = False) -> None:
        """Close and send the pending volumes; with `only_unknown_slice_count`, only those with no known slice count."""
        with self._lock:
            self._send_volumes(self._assembler.flush_volumes(only_unknown_slice_count))

    def log_skip_summary(self) -> None:
        """Log the input that was skipped since the last call, by reason."""
        with self._lock:
            self._skip_counter.log_summary()

    def _add_image(self, image: ScannerImage) -> None:
        if slice_image := self._slice_selector.select_slice(image):
            self._send_slice(slice_image)
        if not slice_image or self._slice_selector.may_start_volume(image):
            self._send_volumes(self._assembler.add_image(image))

    def _send_slice(self, image: SliceImage) -> None:
        try:
            if self._sender.send_slice(image):
                log.info("sent the slice after volume %d", image.navigator_index)
        except Refused as error:
            log.warning("the slice after volume %d was dropped: %s", image.navigator_index, error)

    def _send_volumes(self, items: Iterable[Volume | Refused]) -> None:
        for item in items:
            result = self._override_applier.apply_overrides(item) if isinstance(item, Volume) else item
            if isinstance(result, Refused):
                log.warning("%s", result)
            elif self._sender.send(result):
                self._slice_selector.record_navigator(result)
                log.info("sent volume %d", result.index)
