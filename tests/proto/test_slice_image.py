"""The `slice` message."""

import msgpack
import numpy as np
import pytest

from fetaltrack.proto import SliceImage
from fetaltrack.proto.wire import convert_to_dict, decode_image_message, encode_message

IMAGE = SliceImage("haste", 3, np.arange(6, dtype=np.int16).reshape(3, 2), np.array([1.0, 1.5]), navigator_index=4)


def test_a_slice_round_trips():
    decoded = decode_image_message(encode_message(IMAGE))
    np.testing.assert_array_equal(decoded.data, IMAGE.data)
    assert (decoded.index, decoded.navigator_index, decoded.lps_from_voxel) == (3, 4, None)


@pytest.mark.parametrize(
    ("changes", "expected_reason"),
    [
        ({"shape": [3, 1, 2]}, "[ni, nj, 1]"),
        ({"pixel_mm": [0, 1]}, "pixel_mm must be two sizes"),
        ({"navigator_index": None}, "needs lps_from_voxel or navigator_index"),
        ({"navigator_index": -1}, "navigator_index must be from 0"),
        ({"lps_from_voxel": np.zeros((4, 4)).tolist()}, "must end with the row"),
    ],
)
def test_an_invalid_slice_gets_an_error_with_a_code(changes, expected_reason):
    error = decode_image_message(msgpack.packb(convert_to_dict(IMAGE) | changes))
    assert expected_reason in error.reason and (error.code, error.index) == ("invalid_volume", 3)
