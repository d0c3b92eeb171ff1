"""Every vendor's export layout gives the expected volumes, both when read from disk and through its bridge."""

import shutil
import subprocess
import sys
from io import BytesIO
from pathlib import Path

import ismrmrd
import numpy as np
import pytest
from bridge_harness import assert_same_physical_image, run_bridge, run_dicom_bridge_thread
from pydicom import dcmread
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from vendor_fixtures import (
    EXPORT_BUILDERS,
    LPS_FROM_VOXEL,
    VOXELS,
    create_raw_data_object,
    create_siemens_mosaic,
    write_export,
)

from fetaltrack.proto import Refused, Volume
from fetaltrack.tools.io.dicom.frame_elements import read_dataset
from fetaltrack.tools.io.dicom.images import extract_images
from fetaltrack.tools.io.series import open_series
from fetaltrack.tools.scanner.bridges import directory_poller

PUBLIC_EXPORT_VOLUME_COUNTS = {
    "canon_volumes_silently_merged": 3, "enhanced_time_index_first": 3, "ge_pepolar_mirrored": 1,
    "ge_without_private_tags": 3, "jpeg_lossless": 1, "mosaic_without_csa": 2, "philips_enhanced_mixed_frames": 1,
    "philips_enhanced_series_zero_spacing": 3, "philips_enhanced_two_echoes_and_phase": 1,
    "philips_raw_object_in_folder": 1, "uih_grid": 2, "xa_bold_phase_as_magnitude": 3,
    "xa_enhanced_one_frame_crash": 1, "xa_enhanced_second_echo": 1, "xa_interop_series_per_volume": 3,
}  # fmt: skip
EXPORTS_WITHOUT_DCM2NIIX_REFERENCE = "philips_enhanced_series_zero_spacing", "philips_enhanced_two_echoes_and_phase"


def assert_fixture_volumes(volumes):
    """Assert that `volumes` are the three consecutive volumes that every synthetic export encodes."""
    assert np.diff([volume.index for volume in volumes]).tolist() == [1, 1]
    assert len({volume.series for volume in volumes}) == 1
    for volume, expected_voxels in zip(volumes, VOXELS, strict=True):
        np.testing.assert_array_equal(volume.data, expected_voxels.T)
        np.testing.assert_allclose(volume.lps_from_voxel, LPS_FROM_VOXEL, atol=1e-6)


@pytest.mark.parametrize("layout", EXPORT_BUILDERS)
def test_synthetic_export_is_read_correctly(layout, tmp_path):
    assert_fixture_volumes(list(open_series(write_export(EXPORT_BUILDERS[layout](), tmp_path))))


def test_bridge_forwards_synthetic_exports_after_unusable_files(receiver, tmp_path):
    (export_directory := tmp_path / "export").mkdir()
    with run_bridge(receiver, "dicom", export_directory) as bridge:
        unusable_datasets = [create_siemens_mosaic(0, has_slice_count=False), create_raw_data_object()]
        write_export(unusable_datasets, export_directory / "unusable")
        bridge.wait_for_log("skipping DICOM objects")
        for number, (layout, build_export) in enumerate(EXPORT_BUILDERS.items()):
            datasets = build_export()
            for dataset in datasets:
                dataset.SeriesInstanceUID += f".{number}"
            write_export(datasets, tmp_path / layout).rename(export_directory / layout)
            assert_fixture_volumes(receiver.receive_volumes(3))


def test_restarted_counter_starts_new_run_with_same_series_uid(receiver, tmp_path):
    with run_dicom_bridge_thread(receiver, tmp_path):
        for run_name in "ab":
            write_export([create_siemens_mosaic(0), create_siemens_mosaic(1)], tmp_path / run_name)
            assert [volume.index for volume in receiver.receive_volumes(2)] == [0, 1]


def test_missing_slice_with_constant_counter_does_not_mix_time_points(tmp_path):
    datasets = EXPORT_BUILDERS["constant counter"]()
    first, error, last = open_series(write_export(datasets[:8] + datasets[9:], tmp_path))
    assert "slices are missing" in str(error)
    assert (first.index, last.index) == (7, 9)
    np.testing.assert_array_equal(last.data, VOXELS[2].T)


@pytest.mark.parametrize(("patient_position", "expected_mm"), [("HFS", [0, 0, -40]), ("HFDL", None)])
def test_table_offset_gives_isocentre_only_for_head_first_supine(tmp_path, patient_position, expected_mm):
    (volume,) = open_series(write_export([create_siemens_mosaic(0, PatientPosition=patient_position)], tmp_path))
    np.testing.assert_array_equal(volume.isocentre_lps_mm, expected_mm)


def test_doctor_reports_series_skipped_input_and_missing_metadata(
    run_in_process, scanner, tracker, monkeypatch, tmp_path
):
    monkeypatch.setattr("fetaltrack.tracker.load_tracker", lambda _: tracker)
    output = run_in_process("doctor", write_export(EXPORT_BUILDERS["all frames in one file"](), tmp_path / "a")).stdout
    for text in "3 volumes", "36: phase", "1: DICOM objects", "no valid head in", "--patient-position and --isocentre":
        assert text in output
    assert "tracking: ready" not in output
    assert "tracking: ready" in run_in_process("doctor", scanner.write_nifti(tmp_path / "fetus.nii")).stdout
    unusable_export = write_export([create_siemens_mosaic(0, has_slice_count=False)], tmp_path / "b")
    assert "does not declare its slice count" in run_in_process("doctor", unusable_export, status=1).stdout


def test_subdirectory_is_still_polled_after_transient_error(tmp_path, monkeypatch):
    monkeypatch.setattr(directory_poller, "_RESCAN_INTERVAL_S", 0)
    (tmp_path / "series").mkdir()
    poller = directory_poller.DirectoryPoller(tmp_path)
    original_stat = Path.stat

    def stat_root_only(path, **options):
        return original_stat(path if path == tmp_path else path / "missing", **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", stat_root_only)
        assert poller.poll_new_files() == []
    (tmp_path / "series" / "new").touch()
    assert poller.poll_new_files() == [tmp_path / "series" / "new"]


@pytest.mark.parametrize(("name", "volume_count"), PUBLIC_EXPORT_VOLUME_COUNTS.items())
def test_public_export_matches_dcm2niix_from_disk_and_through_bridge(
    receiver, public_data, tmp_path, name, volume_count
):
    input_directory = public_data / "inputs" / name / "in"
    volumes = list(open_series(input_directory))
    assert [type(volume) for volume in volumes] == [Volume] * volume_count
    if name not in EXPORTS_WITHOUT_DCM2NIIX_REFERENCE:
        dcm2niix = Path(sys.executable).with_name("dcm2niix")
        subprocess.run([dcm2niix, "-f", "%s", "-o", tmp_path, input_directory], check=True)
        for volume, reference in zip(volumes, open_series(min(tmp_path.glob("*.nii"))), strict=True):
            assert_same_physical_image(volume, reference)
    (export_directory := tmp_path / "export").mkdir()
    with run_dicom_bridge_thread(receiver, export_directory):
        # An atomic rename keeps a slow copy from triggering the bridge's slice timeout.
        shutil.copytree(input_directory, tmp_path / name).rename(export_directory / name)
        for volume in volumes:
            assert_same_physical_image(receiver.receive_volume(), volume)


def test_public_mrd_and_nifti_files_give_expected_volume_counts_or_errors(public_data):
    def count_volumes(name, **options):
        (path,) = (public_data / "inputs" / name).glob("in*")
        return sum(isinstance(item, Volume) for item in open_series(path, **options))

    expected_counts = {"mrd_dicom2mrd_volumes_merged": 3, "mrd_client_dummy_header": 2, "nifti_complex": 1}
    assert {name: count_volumes(name) for name in expected_counts} == expected_counts
    assert count_volumes("mrd_two_groups", pick=2) == 2
    for name, expected_message in ("mrd_two_groups", "--pick"), ("xa_vnav_mosaic_in_enhanced", "mosaic"):
        with pytest.raises(Refused, match=expected_message):
            count_volumes(name)


def create_haste_slice(slice_index):
    """Return an anatomical MRD slice with 1.25 mm pixels."""
    pixels = np.full((1, 64, 64), slice_index + 1, np.uint16)
    directions = {"read_dir": (1, 0, 0), "phase_dir": (0, 1, 0), "slice_dir": (0, 0, 1)}
    position_mm = 0, 0, 3 * slice_index
    return ismrmrd.Image.from_array(pixels, position=position_mm, field_of_view=(80, 80, 3), contrast=1, **directions)


def test_mrd_bridge_forwards_navigators_and_their_slices_and_sends_back_all_images(receiver, scanner):
    images = []
    for index in range(3):
        (navigator,) = scanner.create_mrd_images(0)  # the repetition counter is constant
        navigator.data[0, 0, 0, 0] = index
        navigator.meta = {"SequenceDescription": "ep_moco_nav_set"}
        images += [create_haste_slice(index), navigator]
    stream = scanner.encode_mrd_stream(images)
    with run_bridge(receiver, "mrd", "--send-back") as bridge:
        reply = bridge.send_bytes(stream)
        messages = receiver.receive_volumes(5)
        bridge.wait_for_log("skipped 1: anatomical")  # the slice before the first navigator
    assert [(volume.index, volume.data[0, 0, 0]) for volume in messages[::2]] == [(0, 0), (1, 1), (2, 2)]
    slices = [(image.navigator_index, image.data[0, 0], image.lps_from_voxel[2, 3]) for image in messages[1::2]]
    assert slices == [(0, 2, 3), (1, 3, 6)]
    for image, returned in zip(images, ismrmrd.ProtocolDeserializer(BytesIO(reply)).deserialize(), strict=True):
        np.testing.assert_array_equal(returned.data, image.data)
        assert returned.position[:] == image.position[:]
        assert returned.meta == {**image.meta, "Keep_image_geometry": "1"}


@pytest.mark.parametrize("has_undefined_lengths", [False, True])
@pytest.mark.parametrize("transfer_syntax", [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
def test_the_fast_frame_parser_agrees_with_pydicom(tmp_path, transfer_syntax, has_undefined_lengths):
    (dataset, _) = EXPORT_BUILDERS["all frames in one file"]()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    for element in dataset.iterall():
        if element.VR == "SQ":
            element.is_undefined_length = has_undefined_lengths
            for item in element.value:
                item.is_undefined_length_sequence_item = has_undefined_lengths
    content = (write_export([dataset], tmp_path) / "000.dcm").read_bytes()
    fast_dataset = read_dataset(BytesIO(content))
    assert ("PerFrameFunctionalGroupsSequence" in fast_dataset) == transfer_syntax.is_implicit_VR
    for image, expected in zip(extract_images(fast_dataset), extract_images(dcmread(BytesIO(content))), strict=True):
        assert image[1:] == expected[1:]
        np.testing.assert_equal(vars(image.volume), vars(expected.volume))
