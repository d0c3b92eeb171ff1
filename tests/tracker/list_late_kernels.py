"""Load a tracker, track every kind of input, and print each Numba signature that the warm-up had not loaded."""

import gc
import sys
from dataclasses import replace

import numpy as np
from numba.core.dispatcher import Dispatcher
from scipy.spatial.transform import Rotation

from fetaltrack.proto import Control
from fetaltrack.proto.keypoints import BRAIN
from fetaltrack.proto.transforms import make_affine, transform_points
from fetaltrack.tracker import load_tracker
from fetaltrack.tracker.sample import load_sample_volume


def list_signatures():
    kernels = [item for item in gc.get_objects() if issubclass(type(item), Dispatcher)]
    return {f"{kernel.__module__}.{kernel.__name__}{types}" for kernel in kernels for types in kernel.signatures}


def compute_positions_mm(volume):
    return transform_points(volume.lps_from_voxel, np.moveaxis(np.indices(volume.data.shape), 0, -1))


def generate_memory_layouts(volume):
    """Yield `volume` with each data type, as C-ordered, Fortran-ordered, strided and read-only arrays."""
    for order in "CF":
        for dtype in np.int16, np.uint16, np.float32:
            yield replace(volume, data=volume.data.astype(dtype, order))
        data, lps_from_voxel = volume.data.astype(np.float32, order), np.array(volume.lps_from_voxel, order=order)
        data.flags.writeable = lps_from_voxel.flags.writeable = False
        yield replace(volume, data=data, lps_from_voxel=lps_from_voxel)
    yield replace(volume, data=np.repeat(volume.data, 2, axis=1)[:, ::2])


def make_banded_navigator(volume, brain_mm):
    distances_mm = (compute_positions_mm(volume) - brain_mm) @ [0.6, 0, 0.8]
    data = volume.data * (1 - 0.8 * np.exp(-0.5 * (distances_mm / 4) ** 2))
    coarse_data = (data[::2, ::2, ::2] + data[1::2, 1::2, 1::2]).astype(np.float32)
    return replace(volume, data=coarse_data, lps_from_voxel=volume.lps_from_voxel @ np.diag([2, 2, 2, 1]))


def make_phantom(volume):
    offsets_mm = compute_positions_mm(volume) - volume.centre_mm
    is_inside = np.all(np.abs(offsets_mm) < [50, 35, 25], axis=-1) & np.any(offsets_mm < 10, axis=-1)
    return replace(volume, data=np.random.default_rng(0).normal(100 + 900 * is_inside, 10).astype(np.float32))


def rotate_about(volume, centre_mm, angle_deg):
    rotation = Rotation.from_euler("x", angle_deg, degrees=True).as_matrix()
    lps_from_voxel = make_affine(rotation, centre_mm - rotation @ centre_mm) @ volume.lps_from_voxel
    return replace(volume, lps_from_voxel=lps_from_voxel)


def track_series(tracker, volumes):
    tracker.reset()
    return [tracker.step(replace(volume, index=index)) for index, volume in enumerate(volumes)]


def main():
    tracker = load_tracker()
    loaded_signatures = list_signatures()
    assert loaded_signatures
    volume, keypoints_mm = load_sample_volume()
    brain_mm = keypoints_mm[BRAIN]

    assert all(pose.head.valid for pose in track_series(tracker, generate_memory_layouts(volume)))
    interleaved_data = volume.data.copy()
    interleaved_data[:, :, ::2] = np.roll(volume.data, 3, axis=0)[:, :, ::2]
    interleaved, empty = replace(volume, data=interleaved_data), replace(volume, data=np.zeros_like(volume.data))
    track_series(tracker, [replace(interleaved, gestational_weeks=20.0), volume, interleaved, empty, volume])
    navigator = make_banded_navigator(volume, brain_mm)
    assert track_series(tracker, [rotate_about(navigator, brain_mm, angle) for angle in (0, 5, 100)])[1].head.valid
    tracker.apply_control(Control("phantom"))
    phantom = make_phantom(volume)
    assert track_series(tracker, [rotate_about(phantom, volume.centre_mm, angle) for angle in (0, 3, 60)])[1].head.valid

    for signature in sorted(list_signatures() - loaded_signatures):
        print(signature)
    assert "torch" not in sys.modules


if __name__ == "__main__":
    main()
