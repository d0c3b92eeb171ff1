"""The DICOM, MRD and vSend bridges: equivalence of their output, and recovery from invalid input."""

import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO
from threading import Event
from types import SimpleNamespace

import ismrmrd
import numpy as np
import pytest
from bridge_harness import assert_same_physical_image, run_bridge, run_dicom_bridge_thread

from fetaltrack.proto import SliceImage
from fetaltrack.proto.pose import get_keypoint_array
from fetaltrack.tools.io.assembly.scanner_image import ScannerImage
from fetaltrack.tools.io.mrd.stream import MrdImage
from fetaltrack.tools.io.series import Overrides, open_series
from fetaltrack.tools.io.vsend import HEADER_DTYPE, UNPOSITIONED_SLICE, read_vsend_images
from fetaltrack.tools.scanner.bridges import pending_dicom_file
from fetaltrack.tools.scanner.bridges.forwarder import VolumeForwarder
from fetaltrack.tools.scanner.bridges.pending_dicom_file import PendingDicomFile

MRD_CLOSE_MESSAGE = b"\x04\x00"


def test_every_bridge_gives_the_same_keypoints_as_nifti(receiver, scanner, tracker, tmp_path):
    (tmp_path / "export").mkdir()
    with run_dicom_bridge_thread(receiver, tmp_path / "export"):
        scanner.write_dicom(tmp_path / "export" / "patient")
        volumes = receiver.receive_volumes(1)
    with run_bridge(receiver, "mrd") as bridge:
        for as_slices in False, True:
            stream = scanner.encode_mrd_stream(scanner.create_mrd_images(as_slices=as_slices))
            assert bridge.send_bytes(stream) == MRD_CLOSE_MESSAGE
            volumes.append(receiver.receive_volume())
    with run_bridge(receiver, "vsend") as bridge:
        bridge.send_bytes(scanner.encode_vsend(1, mosaic=True) + scanner.encode_vsend(2, size_prefix=False))
        volumes += receiver.receive_volumes(2)
    expected_pose = tracker.step(*open_series(scanner.write_nifti(tmp_path / "a.nii")))
    assert expected_pose.head.valid
    for volume in volumes:
        scanner.assert_matches(volume)
        assert volume.tr_s == 2.5
        tracker.reset()
        differences_mm = get_keypoint_array(tracker.step(volume)) - get_keypoint_array(expected_pose)
        assert np.linalg.norm(differences_mm, axis=1).max() < 0.5


def test_mrd_bridge_drops_only_duplicate_incomplete_and_truncated_volumes(receiver, scanner):
    duplicates = scanner.create_mrd_images(0) * 2
    motion_corrected = scanner.create_mrd_images(1)
    motion_corrected[0].meta = {"ImageProcessingHistory": ["NORM", "MOCO"]}
    second_echo = scanner.create_mrd_images(1, contrast=1)
    phase = scanner.create_mrd_images(1, image_type=ismrmrd.IMTYPE_PHASE)
    incomplete = scanner.create_mrd_images(2, as_slices=True)[1:]
    images = duplicates + motion_corrected + second_echo + phase + incomplete + scanner.create_mrd_images(3)
    with run_bridge(receiver, "mrd") as bridge:
        bridge.send_bytes(b"")
        bridge.send_bytes(scanner.encode_mrd_stream(images + scanner.create_mrd_images(4))[:-1000])
        for text in "duplicate image of volume 0", "volume 2 was dropped", "ended early":
            bridge.wait_for_log(text)
        bridge.send_bytes(scanner.encode_mrd_stream(scanner.create_mrd_images(0)))
        volumes = receiver.receive_volumes(3)
    assert [volume.index for volume in volumes] == [0, 3, 0]
    assert volumes[0].series != volumes[2].series
    assert (volumes[0].patient_position, volumes[0].isocentre_lps_mm.tolist()) == ("HFDL", [0, 0, 0])


def test_vsend_bridge_drops_corrected_truncated_invalid_and_duplicate_records(receiver, scanner):
    motion_corrected, truncated = scanner.encode_vsend(1, corrected=True), scanner.encode_vsend(2)[:-9]
    with run_bridge(receiver, "vsend", "--patient-position", "FFS") as bridge:
        for data in motion_corrected, truncated, b"GET ", scanner.encode_vsend(3), scanner.encode_vsend(3):
            bridge.send_bytes(data)
        bridge.wait_for_log("duplicate image of volume 3")
        bridge.send_bytes(scanner.encode_vsend(4))
        volumes = receiver.receive_volumes(2)
    assert [(volume.index, volume.patient_position) for volume in volumes] == [(3, "FFS"), (4, "FFS")]


def test_dicom_bridge_ignores_existing_and_corrected_files_and_waits_for_partial_file(receiver, scanner, tmp_path):
    scanner.write_dicom(tmp_path, index=7)
    for number in range(10_000):
        (tmp_path / f"old{number}").touch()
    content = scanner.encode_dicom_slice(0, 9)
    with run_bridge(receiver, "dicom", tmp_path) as bridge, (tmp_path / "partial").open("wb", buffering=0) as file:
        file.write(content[:5000])
        scanner.write_dicom(tmp_path, SeriesNumber=6, SeriesInstanceUID="1.2.9", ImageType=["ORIGINAL", "M", "MOCO"])
        scanner.write_dicom(tmp_path, missing_slice=9)
        bridge.wait_for_log("skipping motion-corrected")  # so the bridge has also polled the older, partial file
        file.write(content[5000:])
        volume = receiver.receive_volume()
    assert (volume.series, volume.index) == ("1.2.3", 0)
    scanner.assert_matches(volume)


@pytest.mark.parametrize("is_preallocated", [False, True])
def test_dicom_file_is_accepted_only_after_its_last_write(scanner, tmp_path, monkeypatch, is_preallocated):
    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(pending_dicom_file, "time", clock)
    content = scanner.encode_dicom_slice(0, 9)
    with (tmp_path / "partial").open("wb", buffering=0) as file:
        file.truncate(len(content) if is_preallocated else 0)
        pending_file = PendingDicomFile(tmp_path / "partial", set())
        for chunk in content[:300], content[300:5000], content[5000:]:
            assert pending_file.poll_images() is None
            file.write(chunk)
            clock.now_s += 0.1
            # On a file system with coarse time stamps, this write might otherwise leave the mtime unchanged.
            os.utime(file.fileno(), (clock.now_s, clock.now_s))
    (image,) = pending_file.poll_images()
    np.testing.assert_array_equal(image.volume.data[:, :, 0], scanner.data[:, :, 9])


def test_complete_dicom_file_with_trailing_zero_rows_is_accepted_immediately(scanner, tmp_path):
    masked_scanner = type(scanner)(replace(scanner.volume, data=scanner.data * (np.arange(76) < 70)[:, None]))
    (tmp_path / "a").write_bytes(masked_scanner.encode_dicom_slice(0, 0))
    assert len(PendingDicomFile(tmp_path / "a", set()).poll_images()) == 1


def test_real_dicom_matches_dcm2niix_through_bridge_and_send_command(receiver, public_data, run_in_process, tmp_path):
    reference_paths = sorted((public_data / "dicom").glob("*.nii"))
    assert len(reference_paths) == 7
    with run_bridge(receiver, "dicom", tmp_path), ThreadPoolExecutor(1) as executor:
        for reference_path in reference_paths:
            directory, expected_volumes = reference_path.with_suffix(""), list(open_series(reference_path))
            for file in sorted(directory.iterdir()):
                shutil.copyfile(file, tmp_path / f"{directory.name}-{file.name}")
            volumes = receiver.receive_volumes(len(expected_volumes))
            sent_volumes = executor.submit(receiver.receive_volumes, len(expected_volumes))
            run_in_process("send", directory, "--volumes", receiver.address, "--tr", "0.01")
            for volume, expected in zip(volumes + sent_volumes.result(), expected_volumes * 2, strict=True):
                assert_same_physical_image(volume, expected)


def test_dicom_bridge_forwards_only_named_series_and_logs_its_end(receiver, scanner, tmp_path):
    (export_directory := tmp_path / "export").mkdir()
    staging_directory = tmp_path / "staging"
    scanner.write_dicom(
        staging_directory, SeriesNumber=4, SeriesInstanceUID="1.2.9", SeriesDescription="haste", RepetitionTime=500
    )
    scanner.write_dicom(staging_directory, RepetitionTime=700, SeriesDescription="ep2d_NAV")
    with run_bridge(receiver, "dicom", export_directory, "--named", "nav") as bridge:
        staging_directory.rename(export_directory / "patient")
        assert receiver.receive_volume().tr_s == 0.7
        assert "3 TRs:" in bridge.wait_for_log("the export has stopped")


def test_mrd_bridge_accepts_invalid_xml_int32_voxels_and_direction_attributes(receiver, scanner):
    (image,) = scanner.create_mrd_images()
    header = image.getHead()
    header.data_type, header.slice_dir = ismrmrd.DATATYPE_INT, (0, 0, 0)
    attributes = ismrmrd.Meta(ImageSliceDir=scanner.axes[2].tolist()).serialize().encode()
    header_message = struct.pack("<HI", 3, 16) + b"Dummy XML header"
    array_message = struct.pack("<4HQ", 1030, 5, 0, 1, 2) + bytes(8)
    image_message = MrdImage(header, attributes, image.data.astype("<i4")).encode_message()
    with run_bridge(receiver, "mrd") as bridge:
        bridge.send_bytes(header_message + array_message + image_message + MRD_CLOSE_MESSAGE)
        scanner.assert_matches(receiver.receive_volume())
        bridge.send_bytes(scanner.encode_mrd_stream([]))
        bridge.wait_for_log("raw acquisitions")


def test_vsend_parser_accepts_unsigned_voxels_full_mosaic_size_and_extended_header(scanner):
    unsigned_scanner = type(scanner)(replace(scanner.volume, data=scanner.data.astype(np.uint16) + 40_000))
    record = unsigned_scanner.encode_vsend(mosaic=True, size_prefix=False)
    header, pixels = np.frombuffer(record, HEADER_DTYPE, 1).copy(), record[HEADER_DTYPE.itemsize :]
    header["magic"], header["version"] = b"SIMU", 1
    header["shape"] *= [8, 8, 1]
    mosaic_record = struct.pack("<ii", HEADER_DTYPE.itemsize, len(pixels)) + header.tobytes() + pixels
    header["mosaic"], header["shape"] = False, (64, 64, 32)
    single_slice_record = struct.pack("<ii", 632, 2 * 64 * 64) + header.tobytes() + bytes(16 + 2 * 64 * 64)
    single_slice, image = read_vsend_images(BytesIO(single_slice_record + mosaic_record))
    assert (single_slice.kind, single_slice.volume.data.shape) == (UNPOSITIONED_SLICE, (64, 64, 1))
    unsigned_scanner.assert_matches(image.volume)


def forward_items(items):
    """Return the messages that a forwarder sends for `items`."""
    messages = []

    def send_message(message):
        messages.append(message)
        return True

    forwarder = VolumeForwarder(SimpleNamespace(send=send_message, send_slice=send_message), Overrides(), None)
    for item in items:
        forwarder.add_item(item)
    return messages


def test_vsend_slice_is_forwarded_without_geometry_once_for_each_navigator(scanner):
    header = np.frombuffer(scanner.encode_vsend(size_prefix=False), HEADER_DTYPE, 1).copy()
    header["shape"], header["spacing_mm"] = (6, 4, 32), (1.25, 1.5, 3, 0)
    pixels = np.arange(24, dtype="<u2").reshape(4, 6)
    slice_record = struct.pack("<ii", 632, pixels.nbytes) + header.tobytes() + bytes(16) + pixels.tobytes()
    stream = slice_record + scanner.encode_vsend(7) + 2 * slice_record + scanner.encode_vsend(8) + slice_record
    _, first_slice, _, second_slice = forward_items(read_vsend_images(BytesIO(stream)))
    assert [(image.index, image.navigator_index) for image in (first_slice, second_slice)] == [(0, 7), (1, 8)]
    assert (first_slice.lps_from_voxel, first_slice.pixel_mm.tolist()) == (None, [1.25, 1.5])
    np.testing.assert_array_equal(first_slice.data, pixels.T)


def test_new_epi_series_with_smaller_pixels_loses_no_slice(scanner):
    affines = [np.array([[2, 0, 0, 0], [0, 2, 0, 0], [0, 0, 2, 2 * k], [0, 0, 0, 1.0]]) for k in range(20)]
    slices = [replace(scanner.volume, series="b", data=scanner.data[:, :, :1], lps_from_voxel=a) for a in affines]
    navigators = [ScannerImage(replace(scanner.volume, index=index)) for index in range(3)]
    *messages, volume = forward_items([*navigators, *(ScannerImage(image, slice_count=20) for image in slices)])
    assert (volume.series, volume.data.shape[2]) == ("b", 20)
    assert sum(isinstance(message, SliceImage) for message in messages) <= len(navigators)


@pytest.mark.parametrize("attributes", [b"", b"<", ismrmrd.Meta(Keep_image_geometry=0).serialize().encode() + b"\0"])
def test_replaced_mrd_attribute_has_one_value_and_a_consistent_length(scanner, attributes):
    (original,) = scanner.create_mrd_images()
    image = MrdImage(original.getHead(), attributes, original.data).replace_attribute("Keep_image_geometry", "1")
    assert ismrmrd.Meta.deserialize(image.attributes.rstrip(b"\0")) == {"Keep_image_geometry": "1"}
    assert image.header.attribute_string_len == len(image.attributes)


def test_daemon_options_are_refused_without_serve(run_in_process):
    assert "require --serve" in run_in_process("bridge", "mrd", "--", "--phantom", status=1).stderr


def test_bridge_exits_if_its_daemon_does_not_start(run_in_process, monkeypatch):
    monkeypatch.setattr("fetaltrack.tools.cli.bridge.initialize_service", Event)  # keeps pytest's signal handlers
    assert "did not start" in run_in_process("bridge", "vsend", "--serve", "--", "--no-such-option", status=1).stderr
