"""Corrupt and oversized files give clear errors, lose only the affected volumes, and misalign no output rows."""

import gzip
import json
import struct
import tracemalloc
from contextlib import closing
from dataclasses import replace
from random import Random

import h5py
import ismrmrd
import nibabel
import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st

from fetaltrack.proto import Control, Refused, Volume
from fetaltrack.tools.io.labels.joint_coord import read_keypoints
from fetaltrack.tools.io.output_files import check_output_paths
from fetaltrack.tools.io.series import open_series
from fetaltrack.tracker.service.recorder import Recorder

VOLUME = Volume("a", 0, np.arange(960, dtype=np.int16).reshape(8, 10, 12), np.diag([3.0, 3, 3, 1]))


def encode_nifti(data, **header):
    image = nibabel.Nifti1Image(data, np.diag([3.0, 3, 3, 1]))
    for name, value in header.items():
        image.header[name] = value
    return image.to_bytes()


def write_recording(directory, indices):
    with closing(Recorder(directory, {})) as recorder:
        for index in indices:
            recorder.record_message(replace(VOLUME, index=index))
    return recorder.path


def test_gzip_checksum_error_makes_all_volumes_unreadable(tmp_path):
    compressed = bytearray(gzip.compress(encode_nifti(np.ones((40, 40, 40, 3), np.int16)), compresslevel=0))
    compressed[-1000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(compressed)
    (error,) = open_series(tmp_path)
    assert "CRC" in str(error) and list(error.indices) == [0, 1, 2]


@pytest.mark.parametrize("units", [4, 7, 58, 255])
def test_undefined_nifti_unit_codes_are_treated_as_unknown(tmp_path, units):
    (tmp_path / "a.nii").write_bytes(encode_nifti(VOLUME.data, xyzt_units=units))
    assert [volume.voxel_mm.tolist() for volume in open_series(tmp_path)] == [[3, 3, 3]]


@pytest.mark.parametrize(
    "preceding_bytes", [b"\xa4data\xc5", b"\xa4data\xc5\x07\x80", b"\xa4type\xa6"], ids=["length", "voxel", "type"]
)
def test_corrupt_byte_in_recording_drops_one_volume_and_is_reported(tmp_path, preceding_bytes):
    path = write_recording(tmp_path, range(10))
    content = bytearray(path.read_bytes())
    content[content.index(preceding_bytes, len(content) // 3) + len(preceding_bytes)] = 0xFF
    path.write_bytes(content)
    items = list(open_series(path))
    assert sum(isinstance(item, Volume) for item in items) == 9
    assert sum(str(item).startswith(f"{path} is damaged") for item in items) == 1


def test_repeated_index_in_recording_without_sender_id_starts_new_series(tmp_path):
    item_types = [type(item) for item in open_series(write_recording(tmp_path, [2, 3, 3, 4]))]
    assert item_types == [Volume, Volume, Control, Volume, Volume]


def write_oversized_hdf5(path):
    with ismrmrd.Dataset(path, mode="w") as dataset:
        dataset.append_image("image_0", ismrmrd.Image.from_array(np.ones((2, 2, 2), np.float32)))
    with h5py.File(path, "a") as file:
        del file["dataset/image_0/data"]
        file.create_dataset("dataset/image_0/data", (1, 1, 800, 800, 800), "f4", chunks=(1, 1, 8, 8, 8))


def write_oversized_stream(path):
    header = ismrmrd.ImageHeader(channels=1, matrix_size=(800, 800, 800), data_type=ismrmrd.DATATYPE_FLOAT)
    path.write_bytes(struct.pack("<H", 1022) + bytes(header) + bytes(8))


def write_oversized_mat(path):
    scipy.io.savemat(path, {"joint_coord": np.zeros((10**6, 3, 15), np.uint8)}, do_compression=True)


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.h5", write_oversized_hdf5), ("a.mrd", write_oversized_stream), ("a.mat", write_oversized_mat)],
)
def test_declared_size_is_checked_before_allocation(tmp_path, name, write):
    write(tmp_path / name)
    tracemalloc.start()
    with pytest.raises(Refused, match=r"over the limit|at most"):
        (read_keypoints if write is write_oversized_mat else open_series)(tmp_path / name)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100e6


@pytest.fixture(scope="module")
def valid_files(scanner):
    small_scanner = type(scanner)(replace(scanner.volume, data=VOLUME.data))
    return {
        "a.nii": encode_nifti(np.stack([VOLUME.data] * 2, -1)),
        "a.dcm": small_scanner.encode_dicom_slice(0, 0),
        "a.mrd": small_scanner.encode_mrd_stream(small_scanner.create_mrd_images()),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.nii", "a.dcm", "a.mrd"])
@settings(max_examples=300)
@given(st.integers(0))
def test_corrupt_header_yields_only_volumes_or_errors(valid_files, tmp_path_factory, name, seed):
    random, corrupt_bytes = Random(seed), bytearray(valid_files[name])
    for _ in range(random.randint(1, 4)):
        corrupt_bytes[random.randrange(360 if name == "a.nii" else len(corrupt_bytes))] = random.randrange(256)
    (path := tmp_path_factory.getbasetemp() / name).write_bytes(corrupt_bytes)
    try:
        assert all(isinstance(item, Volume | Refused) for item in open_series(path))
    except Refused as error:
        assert str(error)


def test_force_overwrites_outputs_but_never_inputs(tmp_path):
    for name in "a.nii", "a.mat", "a.jsonl":
        (tmp_path / name).write_text("x")
    (tmp_path / "link").symlink_to(tmp_path / "a.mat")
    check_output_paths(tmp_path / "a.jsonl", force=True, inputs=[tmp_path])
    for output_path, source in ("a.nii", "a.nii"), ("a.nii", "."), ("a.mat", "link"):
        with pytest.raises(Refused, match="is an input"):
            check_output_paths(tmp_path / output_path, force=True, inputs=[tmp_path / source])


def test_batch_keeps_rows_of_unreadable_volumes_and_reprocesses_repaired_file(sample, run_in_process, tmp_path):
    data = np.stack([sample[0].data.astype(np.float32)] * 5, -1)
    (tmp_path / "a.nii").write_bytes(encode_nifti(data)[: -int(1.5 * data[..., 0].nbytes)])
    (output_directory := tmp_path / "out").mkdir()
    replay_arguments = (
        "replay",
        tmp_path / "a.nii",
        "--out",
        output_directory,
        "--export",
        "bids",
        "--masks",
        "--brain-masks",
    )

    def list_rows_with_head_pose():
        return ["n/a" not in line for line in (output_directory / "a_motion.tsv").read_text().splitlines()[1:]]

    (output_directory / "a_motion.json").write_text("user data")
    assert "a_motion.json exists" in run_in_process(*replay_arguments, status=1).stderr
    (output_directory / "a_motion.json").unlink()
    run_in_process(*replay_arguments, status=1)
    assert list_rows_with_head_pose() == [True, True, True, False, False]
    (tmp_path / "a.nii").write_bytes(encode_nifti(data))
    run_in_process(*replay_arguments)
    assert list_rows_with_head_pose() == [True] * 5 and not (output_directory / "a.jsonl.errors").exists()

    poses = [
        json.loads(line) | {"series": "Doe^Jane"} for line in (output_directory / "a.jsonl").read_text().splitlines()
    ]
    (output_directory / "a.jsonl").write_text("\n".join(map(json.dumps, poses)))
    run_in_process("report", output_directory / "a.jsonl", "--series", "case-1", "--out", output_directory / "a.html")
    assert "Doe^Jane" not in (page := (output_directory / "a.html").read_text()) and "case-1" in page
    assert [
        path.stat().st_mode & 0o777 for path in [output_directory / "a.html", *output_directory.glob("*.nii.gz")]
    ] == [0o600] * 3
