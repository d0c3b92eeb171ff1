"""The rotation from patient coordinates to device coordinates."""

import numpy as np
import pytest

from fetaltrack.proto.device import PATIENT_POSITIONS, get_device_from_lps_rotation

# The device directions of the patient's left, posterior and superior. Device +x is right, +y up, +z out of the bore.
EXPECTED_DIRECTIONS = {
    "HFS": ("+x", "-y", "-z"),
    "HFP": ("-x", "+y", "-z"),
    "HFDL": ("-y", "-x", "-z"),
    "HFDR": ("+y", "+x", "-z"),
    "FFS": ("-x", "-y", "+z"),
    "FFP": ("+x", "+y", "+z"),
    "FFDL": ("-y", "+x", "+z"),
    "FFDR": ("+y", "-x", "+z"),
}


@pytest.mark.parametrize("position", PATIENT_POSITIONS)
def test_rotation_matches_the_patient_position(position):
    columns = [int(f"{sign}1") * np.eye(3)["xyz".index(axis)] for sign, axis in EXPECTED_DIRECTIONS[position]]
    np.testing.assert_array_equal(get_device_from_lps_rotation(position), np.transpose(columns))
