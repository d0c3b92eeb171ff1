"""The scanner's device coordinate system (DCS).

Facing the bore from the patient table, +x points right, +y points up, and +z points out of the bore.
"""

import numpy as np

# The LPS direction that points at the floor: supine, prone, decubitus left and decubitus right.
_DOWN_BY_POSTURE = {"S": (0, 1, 0), "P": (0, -1, 0), "DL": (1, 0, 0), "DR": (-1, 0, 0)}
# The LPS direction that points out of the bore: head first and feet first.
_OUTWARD_BY_ENTRY = {"HF": (0, 0, -1), "FF": (0, 0, 1)}

# The supported values of the DICOM attribute Patient Position (0018,5100).
PATIENT_POSITIONS = tuple(entry + posture for entry in _OUTWARD_BY_ENTRY for posture in _DOWN_BY_POSTURE)


def get_device_from_lps_rotation(patient_position: str) -> np.ndarray:
    """Return the (3, 3) rotation from LPS to device coordinates for `patient_position`, such as "HFS"."""
    entry, posture = patient_position[:2], patient_position[2:]
    up = -np.array(_DOWN_BY_POSTURE[posture])
    outward = np.array(_OUTWARD_BY_ENTRY[entry])
    return np.array([np.cross(up, outward), up, outward], float)
