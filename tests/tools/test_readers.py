"""Reading of NIfTI, DICOM and MRD series, keypoint files and label tables."""

import json
import tracemalloc

import ismrmrd
import nibabel
import numpy as np
import pytest
import scipy.io

from fetaltrack.proto import Refused
from fetaltrack.tools.io.labels.datasets import read_labelled_scans
from fetaltrack.tools.io.labels.joint_coord import read_keypoints
from fetaltrack.tools.io.labels.landmarks import read_landmarks, write_landmarks
from fetaltrack.tools.io.series import open_series


def write_constant_nifti(path, value=0, shape=(4, 5, 6), origin=0.0):
    """Write an image of 3 mm voxels that all equal `value`."""
    nibabel.save(
        nibabel.Nifti1Image(np.full(shape, value, np.int16), nibabel.affines.from_matvec(3 * np.eye(3), [origin] * 3)),
        path,
    )


@pytest.mark.parametrize(
    "input_format", ["nifti", "dicom", "dicom without slice count", "mrd", "mrd slices", "mrd hdf5"]
)
def test_every_format_gives_the_same_volumes(scanner, tmp_path, input_format):
    images = [
        image for index in range(2) for image in scanner.create_mrd_images(index, as_slices=input_format != "mrd")
    ]
    if input_format == "nifti":
        scanner.write_nifti(tmp_path / "a.nii.gz", volume_count=2)
    elif "dicom" in input_format:
        for index in range(2):
            scanner.write_dicom(tmp_path, index, **({"ImagesInAcquisition": None} if "without" in input_format else {}))
    elif input_format == "mrd hdf5":
        with ismrmrd.Dataset(tmp_path / "a.h5", mode="w") as dataset:
            dataset.write_xml_header(scanner.encode_mrd_header().rstrip(b"\0"))
            for image in images[::-1]:
                dataset.append_image("image_0", image)
    else:
        (tmp_path / "a.mrd").write_bytes(scanner.encode_mrd_stream(images))
    volumes = list(open_series(tmp_path))
    assert [volume.index for volume in volumes] == [0, 1]
    for volume in volumes:
        scanner.assert_matches(volume)
        assert input_format == "nifti" or (volume.tr_s, volume.patient_position) == (2.5, "HFDL")


def test_nifti_units_scaling_and_sidecar_are_applied(tmp_path):
    image = nibabel.Nifti1Image(np.ones((4, 5, 6, 2), np.int16), np.diag([0.003, 0.003, 0.004, 1]))
    image.header.set_xyzt_units("meter", "msec")
    image.header.set_zooms((0.003, 0.003, 0.004, 2000))
    image.header.set_slope_inter(2, 1)
    nibabel.save(image, tmp_path / "a.nii")
    volume = next(iter(open_series(tmp_path)))
    np.testing.assert_allclose(volume.lps_from_voxel, np.diag([-3, -3, 4, 1]), atol=1e-5)
    assert (volume.data.max(), volume.tr_s) == (3, 2)
    (tmp_path / "a.json").write_text(json.dumps({"RepetitionTime": 3.5, "PatientPosition": "FFDR"}), "utf-8-sig")
    volume = next(iter(open_series(tmp_path)))
    assert (volume.tr_s, volume.patient_position) == (3.5, "FFDR")


def test_nifti_directory_is_one_naturally_sorted_series_unless_grids_differ(tmp_path):
    for number in 10, 9, 1:
        write_constant_nifti(tmp_path / f"f{number}.nii.gz", number)
    (tmp_path / "._f1.nii.gz").write_bytes(b"a Mac's resource fork")
    assert [(volume.series, volume.index, volume.data.max()) for volume in open_series(tmp_path)] == [
        (tmp_path.name, index, value) for index, value in enumerate([1, 9, 10])
    ]
    write_constant_nifti(tmp_path / "g.nii", origin=5)
    assert [(volume.series, volume.index) for volume in open_series(tmp_path)] == [
        ("f1", 0),
        ("f9", 0),
        ("f10", 0),
        ("g", 0),
    ]
    assert [volume.index for volume in open_series(tmp_path, one_series=True)] == [0, 1, 2, 3]


def test_memory_use_is_independent_of_series_length(tmp_path):
    write_constant_nifti(tmp_path / "a.nii.gz", shape=(40, 40, 40, 500))
    tracemalloc.start()
    assert sum(1 for _ in open_series(tmp_path)) == 500
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30 * 2 * 40**3


def test_unusable_input_raises_error_with_cause(scanner, tmp_path):
    nibabel.save(nibabel.Nifti1Image(np.ones((4, 5, 6), np.int16), None), tmp_path / "bare.nii")
    (tmp_path / "text.nii").write_text("hello")
    (tmp_path / "empty").mkdir()
    scanner.write_dicom(scanner.write_dicom(tmp_path / "two"), SeriesNumber=6, SeriesInstanceUID="1.2.9")
    causes = {
        "bare.nii": "no orientation",
        "text.nii": "cannot be read",
        "empty": "contains no",
        "missing.nii": "not exist",
    }
    for name, cause in (causes | {"two": r"series 5 \(52 images\), 6"}).items():
        with pytest.raises(Refused, match=cause):
            open_series(tmp_path / name)
    assert [volume.series for volume in open_series(tmp_path / "two", pick=6)] == ["1.2.9"]


@pytest.mark.parametrize("tags", [{}, {"ImagesInAcquisition": None}])
@pytest.mark.parametrize("missing_slice", [0, 20])
def test_missing_slice_drops_only_its_volume(scanner, tmp_path, missing_slice, tags):
    for index in range(3):
        scanner.write_dicom(tmp_path, index, missing_slice=missing_slice if index == 1 else None, **tags)
    first, error, last = open_series(tmp_path)
    assert (first.index, last.index) == (0, 2) and "volume 1 was dropped" in str(error)


def test_joint_coord_is_one_based_with_two_rows_swapped(tmp_path):
    coordinates = np.ones((2, 3, 15)) * [[2], [5], [11]]
    coordinates[1, 0, 4] = 0
    scipy.io.savemat(tmp_path / "a.mat", {"joint_coord": coordinates})
    points = read_keypoints(tmp_path / "a.mat")
    assert points[0, 0].tolist() == [12, 3, 30]
    assert np.flatnonzero(np.isnan(points[1, :, 0])).tolist() == [4, 15]


def test_landmarks_table_from_spreadsheet_round_trips(tmp_path):
    write_constant_nifti(tmp_path / "=a.nii")
    table = "File, exam ,ga_weeks,brain_i,brain_j,brain_k\r\n,,,,,\r\n=a.nii,x,30,1, 2,3\r\n"
    (tmp_path / "landmarks.csv").write_text(table, "utf-8-sig")
    write_landmarks(read_landmarks(tmp_path), tmp_path / "rewritten.csv")
    assert "\n'=a.nii" in (tmp_path / "rewritten.csv").read_text()
    assert read_landmarks(tmp_path, tmp_path / "rewritten.csv")[0].keypoints_mm[15].tolist() == [-3, -6, 9]
    (tmp_path / "landmarks.csv").write_text(table.replace("30", "30+2"))
    with pytest.raises(Refused, match="line 3: ga_weeks"):
        read_landmarks(tmp_path)


def test_labels_are_read_from_subject_directories(tmp_path):
    (tmp_path / "s1").mkdir()
    for number in 10, 2, 1:
        write_constant_nifti(tmp_path / "s1" / f"s1_{number}.nii.gz", number)
    scipy.io.savemat(tmp_path / "s1" / "s1.mat", {"joint_coord": np.ones((2, 3, 15)) * [[2], [3], [4]]})
    scans = read_labelled_scans(tmp_path)
    assert [(scan.exam, scan.volume.data.max()) for scan in scans] == [("s1", 1), ("s1", 2)]
    assert scans[1].keypoints_mm[0].tolist() == [-6, -3, 9]


@pytest.mark.parametrize(("time_step", "tr_s"), [(2.5, 2.5), (2500, 2.5), (1, None)])
def test_nifti_with_complex_voxels_no_time_unit_and_unnormalized_patient_position(tmp_path, caplog, time_step, tr_s):
    image = nibabel.Nifti1Image(np.full((4, 5, 6, 2), 3 + 4j, np.complex64), np.diag([3.0, 3, 3, 1]))
    image.header.set_zooms((3, 3, 3, time_step))
    nibabel.save(image, tmp_path / "a.nii")
    (tmp_path / "a.json").write_text(json.dumps({"PatientPosition": " hf dl"}))
    volume = next(iter(open_series(tmp_path)))
    assert (volume.data.max(), volume.tr_s, volume.patient_position) == (5, tr_s, "HFDL")
    assert "no time unit" in caplog.text


@pytest.mark.parametrize("title_lines", ["", "sep=;\n", "Landmarks, by file;;\n\n"])
def test_table_with_decimal_commas_and_title_lines_is_read(tmp_path, title_lines):
    write_constant_nifti(tmp_path / "a.nii")
    (tmp_path / "landmarks.csv").write_text(
        f"{title_lines}file;exam;ga_weeks;brain_i;brain_j;brain_k\na.nii;x;30,5;1,5;2;3"
    )
    (scan,) = read_landmarks(tmp_path)
    assert (scan.weeks, scan.keypoints_mm[15, 0]) == (30.5, -4.5)
