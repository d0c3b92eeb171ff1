"""Volume times, slice times and the slice axis from each kind of input."""

import gzip
import json
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import scipy.io
from bridge_harness import assert_same_physical_image
from offline_fixtures import SHAPE, create_image, read_columns, write_dataset, write_files
from vendor_fixtures import ALL_SLICES, SLICE_COUNT, create_siemens_mosaic, create_slice, create_uih_grid, write_export

from fetaltrack.proto import Refused, Volume
from fetaltrack.proto.transforms import LPS_FROM_RAS, transform_points
from fetaltrack.tools import api
from fetaltrack.tools.io.series import open_series

GE = "GE MEDICAL SYSTEMS"


def replay_times_s(run_with_stub, path, *options):
    output_path = path.parent / "poses.jsonl"
    run_with_stub("replay", path, "--out", output_path, "--export", "csv", "--force", *options)
    return [float(cell or "nan") for cell in read_columns(output_path.with_suffix(".csv"), "time_s")]


def encode_ge_protocol(**values):
    compressed = gzip.compress("".join(f'{key} "{value}"\n' for key, value in values.items()).encode())
    return (struct.pack("<I", len(compressed)) + compressed).ljust(2 * (len(compressed) // 2 + 3), b"\0")


def create_ge_series(private_tags=(), get_tags=lambda *_: {}):
    private_tags = [(0x0021104F, "SS", SLICE_COUNT), *private_tags]
    return [create_slice(GE, *indices, private_tags, **get_tags(*indices)) for indices in ALL_SLICES]


def create_mosaics(*times):
    return [create_siemens_mosaic(index, AcquisitionTime=time) for index, time in enumerate(times)]


MULTIPHASE_PROTOCOL = encode_ge_protocol(IOPT="EPI, MPh", SLICEORDER=0, DELACQNOAV=0.35)
DICOM_TIMING_CASES = {
    "GE group delay": (lambda: create_ge_series([(0x0043107C, "FL", 3.0)]), [0, 5, 10]),
    "GE Multiphase protocol": (lambda: create_ge_series([(0x0025101B, "OB", MULTIPHASE_PROTOCOL)]), [0, 2.35, 4.7]),
    "GE variable delay": (
        lambda: create_ge_series(get_tags=lambda index, k: {"TriggerTime": [0, 2350, 6000][index] + 300 * k}),
        [0, 2.35, 6],
    ),
    "constant stamps": (lambda: create_mosaics("120000.5", "120000.5", "120000.5"), [0, 2, 4]),
    "jittered stamps": (lambda: create_mosaics("120000.5", "120002.5125", "120004.51"), [0, 2, 4]),
    "pause across midnight": (lambda: create_mosaics("235957.5", "235959.5", "000007.5"), [0, 2, 10]),
}


@pytest.mark.parametrize("case", DICOM_TIMING_CASES)
def test_dicom_volume_times_include_delays_and_tr_overrides_them(run_with_stub, tmp_path, case):
    build_datasets, expected_times_s = DICOM_TIMING_CASES[case]
    directory = write_export(build_datasets(), tmp_path / "in")
    assert replay_times_s(run_with_stub, directory) == expected_times_s
    assert replay_times_s(run_with_stub, directory, "--tr", 7) == [0, 7, 14]


@pytest.mark.parametrize("release", ["DV26.0_R01_1725.a", "DV28.0_R02_1947.a"])
@pytest.mark.parametrize(("slice_count", "multiband_factor"), [(7, 1), (8, 1), (8, 2), (12, 2), (14, 3)])
@pytest.mark.parametrize(("is_interleaved", "is_descending"), [(0, 0), (1, 0), (1, 1)])
def test_ge_slice_times_match_dcm2niix(tmp_path, release, slice_count, multiband_factor, is_interleaved, is_descending):
    protocol = encode_ge_protocol(
        PSEQ="Gradient Echo", IOPT="EPI, FMRI", SLICEORDER=is_interleaved, VIEWORDER=0, NOSLC=slice_count, DELACQ=0
    )
    private_tags = [(0x0019109C, "LO", "epiRT"), (0x0021104F, "SS", slice_count), (0x0025101B, "OB", protocol)]
    private_tags += [(0x0043107C, "FL", 0.5), (0x004310B6, "LO", [str(multiband_factor), "4", "19"])]
    datasets = []
    for number in range(2 * slice_count):
        position = slice_count - 1 - number % slice_count if is_descending else number % slice_count
        tags = {"InstanceNumber": number + 1, "SoftwareVersions": ["28", "LX", f"MR Software release:{release}"]}
        tags |= {"ImagePositionPatient": [-20, 10 + 4 * position, 30], "ScanningSequence": ["EP", "GR"]}
        pixels = np.full((16, 16), number + 1, np.int16)
        datasets.append(create_slice(GE, 0, 0, private_tags, pixels, MRAcquisitionType="2D", **tags))
        datasets[-1].ensure_file_meta()
        datasets[-1].file_meta.TransferSyntaxUID = "1.2.840.10008.1.2.1"
    directory = write_export(datasets, tmp_path / "in")
    command = [Path(sys.executable).with_name("dcm2niix"), "-f", "a", "-o", tmp_path, directory]
    subprocess.run(command, check=True, capture_output=True)
    (volume, _), (reference, _) = open_series(directory), open_series(tmp_path / "a.nii")
    assert_same_physical_image(volume, reference)
    step = int(np.sign(volume.lps_from_voxel[:3, 2] @ reference.lps_from_voxel[:3, 2]))
    np.testing.assert_allclose(volume.slice_times_s, reference.slice_times_s[::step], atol=1e-4)
    assert volume.tr_s == reference.tr_s == 2.5


def test_uih_slice_times_come_from_the_tiles(tmp_path):
    grid = create_uih_grid(0)
    for tile, offset_s in zip(grid[0x00651051].value, [3, 0, 4, 1, 5, 2], strict=True):
        tile.AcquisitionTime = f"1357{10 + offset_s / 4:09.6f}"
    (volume,) = open_series(write_export([grid], tmp_path))
    np.testing.assert_allclose(volume.slice_times_s, np.array([3, 0, 4, 1, 5, 2]) / 4)


@pytest.mark.parametrize(("vendor", "expected_times_s"), [("SIEMENS", [0, 2.5, 10]), ("other", [0, 2.5, 5])])
def test_mrd_time_stamps_are_used_if_their_unit_is_known(scanner, run_with_stub, tmp_path, vendor, expected_times_s):
    small_scanner = type(scanner)(replace(scanner.volume, data=scanner.data[:8, :8, :8]))
    header = small_scanner.encode_mrd_header().replace(
        b"<vendorExtra/>", b"<systemVendor>%b</systemVendor>" % vendor.encode()
    )
    small_scanner.encode_mrd_header = lambda: header
    ticks = enumerate([100, 1100, 4100])
    images = [small_scanner.create_mrd_images(index, acquisition_time_stamp=tick)[0] for index, tick in ticks]
    (tmp_path / "a.mrd").write_bytes(small_scanner.encode_mrd_stream(images))
    assert replay_times_s(run_with_stub, tmp_path / "a.mrd") == expected_times_s


@pytest.mark.parametrize(
    ("header_tr_s", "sidecar", "expected_times_s", "expected_warning"),
    [
        (3, {"RepetitionTime": 3}, [0, 3, 6], ""),
        (3, {"VolumeTiming": [1, 4, 16]}, [0, 3, 15], ""),
        (3, {"RepetitionTime": 2}, [0, 2, 4], "2 s in the sidecar, but 3 s in the header; using 2 s"),
        (3, {"RepetitionTime": 500}, [0, 3, 6], "500 s in the sidecar, but 3 s in the header; using 3 s"),
        (0, {"RepetitionTime": 2500}, [0, 2.5, 5], "must be milliseconds"),
        (3000, {}, [0, 3, 6], "must be milliseconds; assuming 3 s"),
    ],
)
def test_nifti_times(run_with_stub, tmp_path, caplog, header_tr_s, sidecar, expected_times_s, expected_warning):
    write_dataset(tmp_path, ["sub-1_task-rest"], {"task-rest_bold.json": sidecar}, tr_s=header_tr_s)
    path = tmp_path / "sub-1/func/sub-1_task-rest_bold.nii.gz"
    assert replay_times_s(run_with_stub, path) == expected_times_s
    assert expected_warning in caplog.text if expected_warning else not caplog.text


@pytest.mark.parametrize("volume_timing", [[0, 3], [0, 3, 3], "0 3 6"])
def test_invalid_volume_timing_is_rejected(tmp_path, volume_timing):
    write_files(tmp_path, {"a.nii": create_image(), "a.json": {"VolumeTiming": volume_timing}})
    with pytest.raises(Refused, match="VolumeTiming must"):
        open_series(tmp_path / "a.nii")


def test_nan_voxels_and_time_on_the_fifth_axis_are_read(tmp_path, caplog):
    image = create_image()
    data = image.get_fdata()
    data[0], data[1, 0] = np.nan, np.inf
    write_files(tmp_path, {"a.nii": nibabel.Nifti1Image(data[:, :, :, None], image.affine, image.header)})
    volumes = list(open_series(tmp_path / "a.nii"))
    data[0], data[1, 0] = 0, 0
    np.testing.assert_array_equal(np.stack([volume.data for volume in volumes], -1), data)
    assert caplog.text.count("read as 0") == 1


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("source", ["header", "sidecar", "reversed sidecar"])
def test_slices_reach_the_tracker_along_k_with_their_times(tmp_path, axis, source):
    image, slice_count = create_image(), SHAPE[axis]
    times_s = 0.125 * np.argsort(np.r_[0:slice_count:2, 1:slice_count:2])
    sidecar = {"SliceEncodingDirection": "ijk"[axis], "SliceTiming": times_s.tolist()}
    if source == "header":
        image.header.set_dim_info(slice=axis)
        image.header.set_slice_times(times_s.tolist())
        sidecar = {}
    elif source == "reversed sidecar":
        sidecar = {"SliceEncodingDirection": f"{'ijk'[axis]}-", "SliceTiming": times_s[::-1].tolist()}
    volume, *_ = open_series(write_files(tmp_path, {"a.nii": image, "a.json": sidecar}) / "a.nii")
    stored_volume = Volume("a", 0, image.get_fdata()[..., 0], LPS_FROM_RAS @ image.affine)
    assert_same_physical_image(volume, stored_volume)
    np.testing.assert_array_equal(volume.lps_from_voxel[:, 2], stored_volume.lps_from_voxel[:, axis])
    np.testing.assert_allclose(volume.slice_times_s, times_s)


def test_voxel_exports_keep_the_axis_order_of_a_file_with_slices_along_i(run_with_stub, tmp_path):
    image = create_image()
    write_files(tmp_path, {"a.nii": image, "a.json": {"SliceEncodingDirection": "i"}})
    run_with_stub("replay", tmp_path / "a.nii", "--out", tmp_path / "p.jsonl", "--export", "mat", "--brain-masks")
    masks = nibabel.load(tmp_path / "p_desc-brain_mask.nii.gz")
    np.testing.assert_array_equal(masks.get_fdata(), image.get_fdata() > 100)
    voxels = scipy.io.loadmat(tmp_path / "p.mat")["joint_coord"][0, [1, 0, 2]].T - 1
    expected_mm = api.load(tmp_path / "p.jsonl").keypoints_mm[0, :15]
    np.testing.assert_allclose(transform_points(LPS_FROM_RAS @ image.affine, voxels), expected_mm, atol=1e-6)
    assert json.loads((tmp_path / "a.json").read_text()) == {"SliceEncodingDirection": "i"}
