"""Vendor-independent access to the standard and private tags of one DICOM frame."""

import re
import warnings
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.datadict import keyword_dict

from ....proto import FileFormatError
from ....proto.limits import check_shape
from ..assembly.scanner_image import LATER_ECHO, MAGNITUDE, MOTION_CORRECTED, NON_MAGNITUDE
from .frame_elements import FrameElements, decode_value, list_frame_elements
from .ge_protocol import GeProtocol, compute_slice_fractions, parse_protocol_block

with warnings.catch_warnings(action="ignore"):  # importing nibabel.nicom warns that it is experimental
    from nibabel.nicom import csareader

_NON_MAGNITUDE_IMAGE_TYPES = {"P", "PHASE", "R", "REAL", "I", "IMAGINARY", "PHASE MAP", "FIELD_MAP"}

# Private tags as (Manufacturer prefix, tag), because vendors use the same tag numbers for different data.
# XA is the current software line of Siemens scanners.
_GE_SLICE_COUNT = "GE", 0x0021104F
_GE_IMAGE_TYPE = "GE", 0x0043102F  # 0 for magnitude
_GE_SEQUENCE_NAME = "GE", 0x0019109C
_GE_POLARITY_MODE = "GE", 0x001910B3
_GE_GROUP_DELAY_S = "GE", 0x0043107C
_GE_PROTOCOL_BLOCK = "GE", 0x0025101B
_GE_MULTIBAND_PARAMETERS = "GE", 0x004310B6  # the first is the multiband factor
_PHILIPS_SLICE_COUNT = "PHILIPS", 0x20011018
_PHILIPS_SCALE_SLOPE = "PHILIPS", 0x2005100E
_SIEMENS_MOSAIC_SLICE_COUNT = "SIEMENS", 0x0019100A
_SIEMENS_MOSAIC_TIMES_MS = "SIEMENS", 0x00191029
_SIEMENS_TABLE_POSITION_MM = "SIEMENS", 0x00191014
_XA_TABLE_POSITION_MM = "SIEMENS", 0x00211005
_XA_LOOP_COUNTERS = "SIEMENS", 0x00211106  # separated by underscores; the second is the echo number
_XA_IMAGE_TYPE = "SIEMENS", 0x00211175
_UIH_TILE_SEQUENCE = "UIH", 0x00651051


class FrameTags:
    """The tags that apply to one frame of a DICOM data set."""

    def __init__(self, dataset: Dataset, elements: FrameElements, common_values: dict[int, Any]) -> None:
        """Look up each tag in the frame's `elements`, and otherwise in `dataset`.

        `common_values` is shared by all frames of `dataset`, and caches the values that are not specific to one.
        """
        self._dataset = dataset
        self._elements = elements
        self._common_values = common_values
        self._vendor = str(self.get_value("Manufacturer") or "").upper()

    def get_value(self, keyword_or_tag: str | int) -> Any:
        """Return the value of the element `keyword_or_tag`, or None if it is absent."""
        tag = keyword_dict[keyword_or_tag] if isinstance(keyword_or_tag, str) else keyword_or_tag
        source = self._elements.get(tag)
        if isinstance(source, tuple):
            return decode_value(*source)
        if source is not None:
            return source[tag].value
        if tag not in self._common_values:
            self._common_values[tag] = self._dataset[tag].value if tag in self._dataset else None
        return self._common_values[tag]

    def get_series_name_and_number(self) -> tuple[str, int]:
        """Return a unique name for the series, normally its UID, and its series number."""
        series_number = int(self._dataset.get("SeriesNumber") or 0)
        if "MFSPLIT" in self._get_image_types():
            # This XA export writes each volume as a separate series: series 7 becomes 7001, 7002 and so on.
            original_number = series_number // 1000
            series_suffix = self.get_value("SeriesTime") or original_number
            return f"{self.get_value('FrameOfReferenceUID')}-{series_suffix}", original_number
        return str(self._dataset.SeriesInstanceUID), series_number

    def get_image_kind(self) -> str:
        """Classify the frame as `MOTION_CORRECTED`, `NON_MAGNITUDE`, `LATER_ECHO` or `MAGNITUDE`."""
        image_types = self._get_image_types()
        if "MOCO" in image_types or self.get_value("SeriesDescription") == "MoCoSeries":
            return MOTION_CORRECTED
        # Philips labels any signed image REAL, so REAL excludes a frame only if the file has other components too.
        component = self.get_value("ComplexImageComponent")
        if component != "REAL" or self._dataset.get("ComplexImageComponent") == "MIXED":
            image_types.add(component)
        if image_types & _NON_MAGNITUDE_IMAGE_TYPES or self._get_private_value(_GE_IMAGE_TYPE):
            return NON_MAGNITUDE
        xa_counters = str(self._get_private_value(_XA_LOOP_COUNTERS) or "").split("_")
        is_later_xa_echo = len(xa_counters) > 1 and xa_counters[1] not in ("1", "X")
        is_later_echo = self.get_value("EchoNumbers") not in (None, "", 0, 1) or is_later_xa_echo
        return LATER_ECHO if is_later_echo else MAGNITUDE

    def get_echo_time_ms(self) -> float:
        """Return the echo time in milliseconds, or 0 if it is absent."""
        return float(self.get_value("EffectiveEchoTime") or self.get_value("EchoTime") or 0)

    def get_counter_and_slice_count(self) -> tuple[int, int | None]:
        """Return the zero-based repetition counter, and the number of slices per volume if the header declares it."""
        slice_count = (
            self._get_private_value(_GE_SLICE_COUNT)
            or self._get_private_value(_PHILIPS_SLICE_COUNT)
            or self.get_value("ImagesInAcquisition")
        )
        temporal_position = self.get_value("TemporalPositionIndex") or self.get_value("TemporalPositionIdentifier")
        if not temporal_position and slice_count and self._vendor.startswith("GE"):
            return (int(self.get_value("InstanceNumber")) - 1) // int(slice_count), int(slice_count)
        counter = int(temporal_position or self.get_value("AcquisitionNumber") or 1) - 1
        return counter, int(slice_count) if slice_count else None

    def get_volume_interval_ms(self) -> float:
        """Return RepetitionTime plus GE's delay between volumes, in milliseconds, or 0 if there is no TR."""
        tr_ms = float(self.get_value("RepetitionTime") or 0)
        protocol = self._get_ge_protocol()
        delay_s = _parse_number(self._get_private_value(_GE_GROUP_DELAY_S)) or (protocol.delay_s if protocol else 0)
        return tr_ms and tr_ms + 1000 * max(delay_s, 0)

    def get_time_stamp_s(self) -> float | None:
        """Return the acquisition time of the frame in seconds, on the scanner's clock, or None if it is absent."""
        if self._vendor.startswith("GE") and self.get_value("TriggerTime") is not None:
            return float(self.get_value("TriggerTime")) / 1000
        if (tile_times_s := self._get_uih_tile_times_s()) is not None:
            return float(tile_times_s.min())
        frame_time = str(self.get_value("FrameAcquisitionDateTime") or "")[len("YYYYMMDD") :]
        return _parse_time_of_day_s(frame_time or self.get_value("AcquisitionTime"))

    def get_slice_times_s(self, slice_count: int, time_stamp_s: float | None) -> np.ndarray | None:
        """Return the acquisition times in seconds of the frame's `slice_count` slices, or None if they are absent.

        `time_stamp_s` is the result of `get_time_stamp_s`.
        """
        if slice_count == 1:
            protocol_time_s = self._compute_ge_slice_time_s()
            time_s = time_stamp_s if protocol_time_s is None else protocol_time_s
            return None if time_s is None else np.array([time_s])
        if (tile_times_s := self._get_uih_tile_times_s()) is not None:
            return tile_times_s - tile_times_s.min() if np.ptp(tile_times_s) > 0 else None
        times_ms = self._get_private_value(_SIEMENS_MOSAIC_TIMES_MS)
        return np.array(times_ms) / 1000 if np.shape(times_ms) == (slice_count,) else None

    def get_isocentre_mm(self, patient_position: str | None) -> np.ndarray | None:
        """Return the (3,) LPS position of the isocentre from the Siemens table position, or None if it is unknown.

        The sign convention of a nonzero table position is known only if `patient_position` is HFS.
        """
        table_mm = self._get_private_value(_SIEMENS_TABLE_POSITION_MM) or self._get_private_value(_XA_TABLE_POSITION_MM)
        is_known = table_mm is not None and len(table_mm) == 3 and (patient_position == "HFS" or not any(table_mm))
        return np.array(table_mm, float) if is_known else None

    def rescale_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Apply the frame's rescale slope and intercept to the stored values in `pixels`."""
        slope = float(self.get_value("RescaleSlope") or 1)
        intercept = float(self.get_value("RescaleIntercept") or 0)
        if philips_scale := self._get_private_value(_PHILIPS_SCALE_SLOPE):
            # Recover the floating-point values of the reconstruction instead of the display values.
            slope, intercept = 1 / philips_scale, intercept / (slope * philips_scale)
        return pixels if (slope, intercept) == (1, 0) else pixels * np.float32(slope) + np.float32(intercept)

    def has_reversed_rows(self, counter: int) -> bool:
        """Return True if the volume with the zero-based repetition `counter` is stored with its rows reversed.

        GE's epi_pepolar sequence reverses all volumes in mode 1, even counters in mode 2 and odd counters in mode 3.
        """
        if "epi_pepolar" not in str(self._get_private_value(_GE_SEQUENCE_NAME)):
            return False
        return float(self._get_private_value(_GE_POLARITY_MODE) or 0) in (1, 2 + counter % 2)

    def get_uih_tile_origins_mm(self) -> np.ndarray:
        """Return the (slices, 3) LPS origins of the tiles of a UIH grid image, or an empty array for other images."""
        tiles = self._get_private_value(_UIH_TILE_SEQUENCE) or ()
        return np.array([tile.ImagePositionPatient for tile in tiles], float)

    def get_siemens_mosaic_layout(self) -> tuple[int, np.ndarray | None]:
        """Return the slice count of a Siemens mosaic (0 for other images) and the CSA header's slice normal, if any."""
        if "MOSAIC" not in self._get_image_types():
            return 0, None
        csa_header = csareader.get_csa_header(self._dataset)
        csa_slice_count = csa_header and csareader.get_n_mosaic(csa_header)
        if slice_count := csa_slice_count or self._get_private_value(_SIEMENS_MOSAIC_SLICE_COUNT):
            return int(slice_count), csareader.get_slice_normal(csa_header) if csa_header else None
        # XA also labels single slices MOSAIC. A true mosaic is much wider than the acquisition matrix.
        frequency_steps = self.get_value("MRAcquisitionFrequencyEncodingSteps") or np.inf
        matrix_size = max(self.get_value("AcquisitionMatrix") or [frequency_steps])
        if self._dataset.Columns > 2 * matrix_size:
            raise FileFormatError("a DICOM mosaic does not declare its slice count; export the series as single slices")
        return 0, None

    def _get_uih_tile_times_s(self) -> np.ndarray | None:
        """Return the time of day of each tile of a UIH grid image, or None if any is absent."""
        tiles = self._get_private_value(_UIH_TILE_SEQUENCE) or ()
        times_s = [_parse_time_of_day_s(tile.get("AcquisitionTime")) for tile in tiles]
        return np.array(times_s) if times_s and None not in times_s else None

    def _get_ge_protocol(self) -> GeProtocol | None:
        block = self._get_private_value(_GE_PROTOCOL_BLOCK)
        return parse_protocol_block(block) if isinstance(block, bytes) else None

    def _compute_ge_slice_time_s(self) -> float | None:
        """Return the time of a GE slice within its volume, or None if the protocol block does not determine it."""
        protocol = self._get_ge_protocol()
        if protocol is None or not (slice_count := self.get_counter_and_slice_count()[1]):
            return None
        multiband_match = re.search(r"\d+", str(self._get_private_value(_GE_MULTIBAND_PARAMETERS)))
        multiband_factor = max(int(multiband_match[0]), 1) if multiband_match else 1
        software_versions = str(self.get_value("SoftwareVersions"))
        check_shape((1, 1, slice_count))
        fractions = compute_slice_fractions(slice_count, protocol.is_interleaved, multiband_factor, software_versions)
        slice_number = (int(self.get_value("InstanceNumber") or 1) - 1) % slice_count
        return fractions[slice_number] * float(self.get_value("RepetitionTime") or 0) / 1000

    def _get_image_types(self) -> set[str]:
        standard_types = self.get_value("FrameType") or self.get_value("ImageType")
        return {*(standard_types or ()), *(self._get_private_value(_XA_IMAGE_TYPE) or ())}

    def _get_private_value(self, private_tag: tuple[str, int]) -> Any:
        vendor, tag = private_tag
        return self.get_value(tag) if self._vendor.startswith(vendor) else None


def _parse_number(value: Any) -> float:
    """Return the decimal string `value` as a number, or 0 if it is absent. An implicit-VR file may give raw bytes."""
    return float((value.strip(b"\0 ") if isinstance(value, bytes) else value) or 0)


def _parse_time_of_day_s(value: object) -> float | None:
    """Return the seconds since midnight in the DICOM time `value`, or None if it is absent or has no seconds."""
    match = re.match(r"(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)", str(value))
    return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3]) if match else None


def list_frame_tags(dataset: Dataset) -> list[FrameTags]:
    """Return the tags of each frame of `dataset`."""
    common_values: dict[int, Any] = {}
    return [FrameTags(dataset, elements, common_values) for elements in list_frame_elements(dataset)]
