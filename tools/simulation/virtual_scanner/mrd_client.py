"""The image output of the virtual scanner, as an MRD stream to `bridge mrd`."""

import socket
import struct
from itertools import count

import numpy as np

from ....proto import Volume
from ....proto.addresses import parse_tcp_address
from ....proto.transforms import normalize_vectors, transform_points
from ...io.mrd.library import MessageId, ismrmrd
from ...io.mrd.stream import MrdImage

_NAVIGATOR_SERIES_INDEX = 1
_ANATOMICAL_SERIES_INDEX = 2
_HEADER_TEMPLATE = (
    "<ismrmrdHeader><measurementInformation><patientPosition>{position}</patientPosition></measurementInformation>"
    "<sequenceParameters><TR>{tr_ms:g}</TR></sequenceParameters></ismrmrdHeader>"
)


class MrdClient:
    """One measurement. Like a real scanner, it names no series, and its isocentre is the origin of LPS."""

    def __init__(self, address: str, tr_s: float, patient_position: str) -> None:
        """Connect to the bridge at `address`, and send a header with `tr_s` and the DICOM `patient_position`."""
        self._connection = socket.create_connection(parse_tcp_address(address))
        self._slice_counter = count()
        header = _HEADER_TEMPLATE.format(position=patient_position, tr_ms=1000 * tr_s).encode()
        self._connection.sendall(struct.pack("<HI", MessageId.HEADER, len(header)) + header)

    def send_navigator(self, navigator: Volume) -> None:
        """Send `navigator` as one 3D image, whose repetition counter is its index."""
        self._send_image(navigator.data, navigator.lps_from_voxel, _NAVIGATOR_SERIES_INDEX, navigator.index)

    def send_slice(self, pixels: np.ndarray, lps_from_voxel: np.ndarray) -> None:
        """Send the anatomical slice `pixels` (W, H), which has the affine `lps_from_voxel` (4, 4)."""
        self._send_image(pixels[:, :, None], lps_from_voxel, _ANATOMICAL_SERIES_INDEX, next(self._slice_counter))

    def close(self) -> None:
        """End the measurement, and wait for the bridge's close message."""
        with self._connection:
            self._connection.sendall(struct.pack("<H", MessageId.CLOSE))
            self._connection.recv(struct.calcsize("<H"), socket.MSG_WAITALL)

    def _send_image(self, data: np.ndarray, lps_from_voxel: np.ndarray, series_index: int, repetition: int) -> None:
        axes = lps_from_voxel[:3, :3].T
        read, phase, normal = map(tuple, normalize_vectors(axes))
        image = ismrmrd.Image.from_array(
            data.T.astype(np.float32),
            position=tuple(transform_points(lps_from_voxel, (np.array(data.shape) - [0, 0, 1]) / 2)),
            field_of_view=tuple(np.linalg.norm(axes, axis=1) * data.shape),
            read_dir=read,
            phase_dir=phase,
            slice_dir=normal,
            image_type=ismrmrd.IMTYPE_MAGNITUDE,
            image_series_index=series_index,
            repetition=repetition,
        )
        self._connection.sendall(MrdImage(image.getHead(), b"", image.data).encode_message())
