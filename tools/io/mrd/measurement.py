"""Conversion of the images of one MRD measurement into scanner images. No patient identifiers are retained."""

import logging
import re
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ....proto import Refused, Volume
from ....proto.transforms import make_affine
from ..assembly.scanner_image import (
    MAGNITUDE,
    MOTION_CORRECTED,
    NON_MAGNITUDE,
    ScannerImage,
    convert_to_volume_tr_s,
    parse_patient_position,
)
from .library import ismrmrd
from .stream import MrdImage

log = logging.getLogger(__name__)

# The image types from which a magnitude can be computed; 0 means that the sender did not set the type.
_MAGNITUDE_IMAGE_TYPES = (0, ismrmrd.IMTYPE_MAGNITUDE, ismrmrd.IMTYPE_COMPLEX)
# The unit of acquisition_time_stamp on Siemens scanners. MRD defines none, so other vendors' stamps only order slices.
_TIME_STAMP_UNIT_S = 0.0025
# The userParameterString in the XML header that sets the series name.
_SERIES_NAME_PARAMETER = "fetaltrack_series"


class Measurement:
    """The metadata from the XML header of one measurement, which applies to all of its images."""

    def __init__(self, name: str, number: int | None = None) -> None:
        """Use `name` as the prefix of series names. In a file with several measurements, `--pick` selects `number`."""
        self._name = name
        self._number = number
        self._is_named_by_header = False
        self._protocol_name = ""
        self._is_siemens = False
        self._tr_s: float | None = None
        self._patient_position: str | None = None
        # Keyed by the set of in-plane matrix sizes, which is empty for an encoding that declares no matrix.
        self._slice_count_by_matrix: dict[frozenset[int], int] = {}

    def parse_header(self, xml: bytes) -> None:
        """Read the TR, slice counts, protocol name, patient position and series name from `xml`.

        An invalid header is logged and is not an error, because the image headers suffice for tracking.
        """
        try:
            root = ElementTree.fromstring(xml.rstrip(b"\0"))
            self._tr_s = convert_to_volume_tr_s(float(root.findtext("{*}sequenceParameters/{*}TR") or 0))
            for encoding in root.iterfind("{*}encoding"):
                first_slice = _find_integer(encoding, "encodingLimits/slice/minimum")
                last_slice = _find_integer(encoding, "encodingLimits/slice/maximum")
                matrix_sizes = {_find_integer(encoding, f"reconSpace/matrixSize/{axis}") for axis in "xy"}
                if last_slice > first_slice:
                    self._slice_count_by_matrix[frozenset(matrix_sizes - {0})] = last_slice - first_slice + 1
        except ElementTree.ParseError, ValueError, LookupError:
            log.warning("the MRD header is not valid XML with a numeric TR and slice limits; using the image headers")
            return
        self._protocol_name = root.findtext(".//{*}protocolName") or ""
        self._is_siemens = "SIEMENS" in (root.findtext(".//{*}systemVendor") or "").upper()
        self._patient_position = parse_patient_position(root.findtext(".//{*}patientPosition"))
        for parameter in root.iterfind(".//{*}userParameterString"):
            if parameter.findtext("{*}name") == _SERIES_NAME_PARAMETER and (name := parameter.findtext("{*}value")):
                self._name = name
                self._is_named_by_header = True

    def convert_image(self, image: MrdImage) -> ScannerImage:
        """Convert `image`, reducing complex or multi-channel data to its root-sum-of-squares magnitude."""
        header, channels = image.header, image.data
        if not channels.size:
            raise Refused(f"an MRD image of shape {channels.shape} has no voxels")
        is_single_real_channel = len(channels) == 1 and not np.iscomplexobj(channels)
        data = (channels[0] if is_single_real_channel else np.linalg.norm(channels, axis=0)).T
        try:
            attributes = ismrmrd.Meta.deserialize(image.attributes.rstrip(b"\0"))
            lps_from_voxel = _compute_lps_from_voxel(header, attributes, np.array(data.shape))
        except Exception as error:  # ismrmrd raises many exception types
            raise Refused("an MRD image's attributes must be XML, with three numbers for each direction") from error
        series = self._name if self._is_named_by_header else f"{self._name}-{header.image_series_index}"
        time_stamp_s = _TIME_STAMP_UNIT_S * header.acquisition_time_stamp
        volume = Volume(
            series,
            header.repetition,
            data,
            lps_from_voxel,
            self._tr_s,
            time_stamp_s if self._is_siemens else None,
            patient_position=self._patient_position,
            isocentre_lps_mm=np.zeros(3),  # MRD positions are relative to the isocentre
        )
        if data.shape[2] == 1:
            volume = replace(volume, slice_times_s=np.array([time_stamp_s]))
        # The slice count is looked up by matrix size, because the header may describe only the anatomical slices.
        default_slice_count = self._slice_count_by_matrix.get(frozenset())
        description = attributes.get("SequenceDescription") or attributes.get("SeriesDescription")
        return ScannerImage(
            volume,
            slice_count=self._slice_count_by_matrix.get(frozenset(data.shape[:2]), default_slice_count),
            kind=_classify_image(header, attributes),
            echo=header.contrast,
            series_number=self._number or header.image_series_index,
            description=str(description or self._protocol_name),
        )


def _find_integer(element: ElementTree.Element, path: str) -> int:
    """Return the integer at `path` below `element`, in any XML namespace, or 0 if it is absent."""
    return int(element.findtext("{*}" + path.replace("/", "/{*}")) or 0)


def _classify_image(header: ismrmrd.ImageHeader, attributes: dict[str, Any]) -> str:
    # MOCO must be a separate word, because the name of a navigator sequence (ep_moco_nav_set) also contains it.
    words = re.findall(r"\w+", str([attributes.get("ImageType"), attributes.get("ImageProcessingHistory")]).upper())
    if "MOCO" in words or attributes.get("SequenceDescription") == "MoCoSeries":
        return MOTION_CORRECTED
    return MAGNITUDE if header.image_type in _MAGNITUDE_IMAGE_TYPES else NON_MAGNITUDE


def _compute_lps_from_voxel(header: ismrmrd.ImageHeader, attributes: dict[str, Any], shape: np.ndarray) -> np.ndarray:
    """Return the (4, 4) affine of an image of `shape`. Directions in `attributes` override those in `header`."""
    defaults = {"ImageRowDir": header.read_dir, "ImageColumnDir": header.phase_dir, "ImageSliceDir": header.slice_dir}
    directions = [np.array(attributes.get(key, list(default)), float).reshape(3) for key, default in defaults.items()]
    axes = np.transpose(directions) * np.array(header.field_of_view) / shape
    # header.position is the image centre: index N/2 in plane (the FFT centre), and (N - 1)/2 along the slice axis.
    centre_voxel = (shape - [0, 0, 1]) / 2
    return make_affine(axes, np.array(header.position) - axes @ centre_voxel)
