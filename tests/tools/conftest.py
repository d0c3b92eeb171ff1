"""Fixtures for the tools: one scan encoded in every input format, a volume receiver and a browser."""

import shutil
import struct
from dataclasses import replace
from io import BytesIO
from math import ceil, sqrt

import ismrmrd
import nibabel
import numpy as np
import pydicom
import pytest
import zmq
from bridge_harness import PATIENT_SURNAME, VolumeReceiver
from offline_fixtures import StubTracker
from playwright.sync_api import expect, sync_playwright
from scipy.spatial.transform import Rotation

from fetaltrack.proto.transforms import LPS_FROM_RAS, make_affine, transform_points
from fetaltrack.tracker.image.image import Image


class FakeScanner:
    """Encodes one volume as NIfTI, DICOM, MRD or vSend. The `index` parameters are repetition counters."""

    PATIENT_NAME = f"{PATIENT_SURNAME}^Jane"

    def __init__(self, volume):
        self.volume, self.data, self.lps_from_voxel = volume, volume.data, volume.lps_from_voxel
        self.axes = (self.lps_from_voxel[:3, :3] / volume.voxel_mm).T

    def write_nifti(self, path, volume_count=0):
        """Write a 4D file of `volume_count` copies to `path`, or a 3D file if `volume_count` is 0."""
        data = np.stack([self.data] * volume_count, -1) if volume_count else self.data
        nibabel.save(nibabel.Nifti1Image(data, LPS_FROM_RAS @ self.lps_from_voxel), path)
        return path

    def encode_dicom_slice(self, index, slice_index, **tags):
        """Return the bytes of a single-slice DICOM file, in which `tags` override the defaults."""
        origin_mm = transform_points(self.lps_from_voxel, np.array([0, 0, slice_index]))
        image = pydicom.Dataset()
        image.set_pixel_data(self.data[:, :, slice_index].T.copy(), "MONOCHROME2", 16)
        image.update(
            {
                "SOPClassUID": pydicom.uid.MRImageStorage,
                "PatientName": self.PATIENT_NAME,
                "SeriesInstanceUID": "1.2.3",
                "SeriesNumber": 5,
                "AcquisitionNumber": index + 1,
                "ImageType": ["ORIGINAL", "PRIMARY", "M"],
                "ImagesInAcquisition": self.data.shape[2],
                "RepetitionTime": 2500,
                "PatientPosition": "HFDL",
                "SliceThickness": 1,
                "PixelSpacing": list(self.volume.voxel_mm[1::-1].round(6)),
                "ImageOrientationPatient": list(self.axes[:2].ravel().round(8)),
                "ImagePositionPatient": list(origin_mm.round(5)),
            }
            | tags
        )
        image.save_as(file := BytesIO(), enforce_file_format=True)
        return file.getvalue()

    def write_dicom(self, directory, index=0, missing_slice=None, **tags):
        """Write one file per slice to `directory` in random order, except for the slice index `missing_slice`."""
        directory.mkdir(exist_ok=True)
        for slice_index in np.random.default_rng(index).permutation(self.data.shape[2]):
            if slice_index != missing_slice:
                name = f"{self.PATIENT_NAME}.{tags.get('SeriesNumber', 5)}.{index}.{slice_index}"
                (directory / name).write_bytes(self.encode_dicom_slice(index, slice_index, **tags))
        return directory

    def encode_mrd_header(self):
        """Return an XML header that violates the schema and ends in a NUL byte, like those of real scanners."""
        return f"""<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD"><vendorExtra/>
        <subjectInformation><patientName>{self.PATIENT_NAME}</patientName></subjectInformation>
        <measurementInformation><patientPosition>HFDL</patientPosition></measurementInformation>
        <encoding><encodingLimits><slice><minimum>0</minimum><maximum>{self.data.shape[2] - 1}</maximum></slice>
        </encodingLimits></encoding><sequenceParameters><TR>2500</TR></sequenceParameters></ismrmrdHeader>\0""".encode()

    def create_mrd_images(self, index=0, as_slices=False, **header):
        """Return one 3D image or, with `as_slices`, single slices in random order. `header` sets header fields."""
        width, height, slice_count = self.data.shape
        slice_ranges = (
            [(slice_index, 1) for slice_index in np.random.default_rng(index).permutation(slice_count)]
            if as_slices
            else [(0, slice_count)]
        )
        return [
            ismrmrd.Image.from_array(
                self.data[:, :, first : first + count].T,
                position=tuple(
                    transform_points(self.lps_from_voxel, np.array([width, height, 2 * first + count - 1]) / 2)
                ),
                field_of_view=tuple(self.volume.voxel_mm * [width, height, 0.6 if as_slices else slice_count]),
                **dict(zip(("read_dir", "phase_dir", "slice_dir"), map(tuple, self.axes), strict=True)),
                **{"repetition": index, "image_type": ismrmrd.IMTYPE_MAGNITUDE} | header,
            )
            for first, count in slice_ranges
        ]

    def encode_mrd_stream(self, images):
        """Return a complete stream: configuration, XML header, text, a raw acquisition, `images` and close."""
        stream, header = BytesIO(), self.encode_mrd_header()
        with ismrmrd.ProtocolSerializer(stream) as serializer:
            serializer.serialize(ismrmrd.serialization.ConfigFile("default"))
            stream.write(struct.pack("<HI", 3, len(header)) + header)
            for message in "a log line", ismrmrd.Acquisition.from_array(np.zeros((2, 8), np.complex64)), *images:
                serializer.serialize(message)
        return stream.getvalue()

    def encode_vsend(self, index=0, mosaic=False, corrected=False, size_prefix=True):
        """Return one vSend record, packed independently of the parser's header definition."""
        width, height, slice_count = self.data.shape
        pixels = self.data.T
        if mosaic:
            tiles_per_side = ceil(sqrt(slice_count))
            tiles = [*pixels, *np.zeros((tiles_per_side**2 - slice_count, height, width), pixels.dtype)]
            pixels = np.block(
                [tiles[row * tiles_per_side : (row + 1) * tiles_per_side] for row in range(tiles_per_side)]
            )
        header = struct.pack(
            "@5si64s64s16s256s16s??4d3i16f4i?5s6d",
            *(b"ERTI", 4, b"1.2.4", b"EPI", b"3Dt", self.PATIENT_NAME.encode(), b"int16_t", True, mosaic, 0, 0, 0, 0),
            *(width, height, slice_count, *(LPS_FROM_RAS @ self.lps_from_voxel).ravel()),
            *(2500, 0, index, 9, corrected, b"", *[0] * 6),
        )
        return struct.pack("<ii", len(header), pixels.nbytes) * size_prefix + header + pixels.tobytes()

    def assert_matches(self, volume):
        """Assert that `volume` has the voxels and the affine of the encoded volume."""
        np.testing.assert_array_equal(volume.data, self.data)
        np.testing.assert_allclose(volume.lps_from_voxel, self.lps_from_voxel, atol=1e-3)


@pytest.fixture(scope="session")
def scanner(sample):
    """Return a `FakeScanner` for the sample volume, resampled to an oblique, off-centre and anisotropic grid."""
    volume, true_keypoints_mm = sample
    shape, voxel_axes = (
        (92, 76, 52),
        Rotation.from_euler("xyz", [17, -24, 33], degrees=True).as_matrix() * [2.8, 3.2, 4.5],
    )
    lps_from_voxel = make_affine(voxel_axes, true_keypoints_mm.mean(0) - voxel_axes @ shape / 2)
    data = Image(volume.data.astype(np.float32), volume.lps_from_voxel).resample_to_grid(lps_from_voxel, shape).data
    table_offset = make_affine(np.eye(3), np.array([40, -70, -1250]))
    return FakeScanner(replace(volume, data=data.astype(np.int16) + 1, lps_from_voxel=table_offset @ lps_from_voxel))


@pytest.fixture
def receiver():
    """Yield a `VolumeReceiver` that is bound to a free loopback port."""
    with zmq.Context() as context, context.socket(zmq.XSUB) as subscriber:
        subscriber.linger, subscriber.rcvtimeo = 0, 60_000
        subscriber.bind("tcp://127.0.0.1:*")
        subscriber.send(b"\x01")
        yield VolumeReceiver(subscriber)


@pytest.fixture(scope="module")
def browser():
    """Yield a headless Chromium that can resolve no host name."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=30_000)
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
    flags += ["--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="module")
def shared_page(browser):
    """Yield the one page that the tests of a module share, with the lists of its JavaScript errors and its requests."""
    errors, urls = [], []
    with browser.new_page(has_touch=True) as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page, errors, urls


@pytest.fixture
def page(shared_page):
    """Yield the shared page, then assert that it raised no JavaScript error and made only local requests."""
    page, errors, urls = shared_page
    errors.clear()
    page.set_viewport_size({"width": 1280, "height": 720})
    page.emulate_media(media="screen")
    page.evaluate("scrollTo(0, 0)")
    yield page
    assert not errors
    assert all(url.startswith(("http://127.0.0.1:", "file:", "data:")) for url in urls)


@pytest.fixture
def run_with_stub(run_in_process, monkeypatch):
    """Return the function of `run_in_process`, with a `StubTracker` in place of the networks."""
    monkeypatch.setattr("fetaltrack.tools.analysis.batch._load_cached_tracker", lambda *_: StubTracker())
    monkeypatch.setattr("fetaltrack.tracker.load_tracker", lambda *_: StubTracker())
    return run_in_process


@pytest.fixture
def write_labels(public_data, tmp_path):
    """Return a function that lists the first public scan of each exam, and returns `--scans` and `--labels` for it."""

    def write_label_table(*exams):
        header, *rows = (public_data / "fetal-epi/landmarks.csv").read_text().splitlines()
        selected_rows = [next(row for row in rows if row.split(",")[1] == exam) for exam in exams]
        (path := tmp_path / "labels.csv").write_text("\n".join([header, *selected_rows]))
        return "--scans", public_data / "fetal-epi", "--labels", path

    return write_label_table
