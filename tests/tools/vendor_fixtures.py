"""Small synthetic DICOM exports in each vendor's layout, all of which encode the same volumes of random voxels."""

from io import BytesIO

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.uid import EnhancedMRImageStorage, MRImageStorage, RawDataStorage, generate_uid

MATRIX_SIZE, SLICE_COUNT, VOLUME_COUNT = 16, 6, 3
VOXELS = np.random.default_rng(0).integers(1, 900, (VOLUME_COUNT, SLICE_COUNT, MATRIX_SIZE, MATRIX_SIZE), np.int16)
"""Indexed [volume, slice, row, column]."""
LPS_FROM_VOXEL = np.array([[3.0, 0, 0, -20], [0, 0, 4, 10], [0, -3, 0, 30], [0, 0, 0, 1]])
ALL_SLICES = [(volume_index, slice_index) for volume_index in range(VOLUME_COUNT) for slice_index in range(SLICE_COUNT)]
ORIENTATION_TAGS = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
SPACING_TAGS = {"PixelSpacing": [3, 3], "SliceThickness": 4, "SpacingBetweenSlices": 4}
TILE_COLUMNS = 3


def get_position_tags(slice_index):
    return {"ImagePositionPatient": [-20, 10 + 4 * slice_index, 30]}


def create_dataset(private_tags=(), **tags):
    """Return a data set with the standard `tags` and the (tag, value representation, value) `private_tags`."""
    dataset = Dataset()
    dataset.update(tags)
    for tag, value_representation, value in private_tags:
        dataset.add_new(tag, value_representation, value)
    return dataset


def create_image(vendor, pixels, private_tags=(), **tags):
    defaults = {"SOPClassUID": MRImageStorage, "SeriesInstanceUID": "1.2.3", "SeriesNumber": 5, "Modality": "MR"}
    defaults |= {"ImageType": ["ORIGINAL", "PRIMARY", "M"], "RepetitionTime": 2000, "StudyInstanceUID": "1.2"}
    dataset = create_dataset(private_tags, Manufacturer=vendor, **defaults | tags)
    dataset.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 16)
    return dataset


def create_slice(vendor, volume_index, slice_index, private_tags=(), pixels=None, **tags):
    """Return a single-frame image of one slice of `VOXELS`, or of `pixels` at that slice's position."""
    defaults = ORIENTATION_TAGS | SPACING_TAGS | get_position_tags(slice_index)
    defaults["InstanceNumber"] = 1 + volume_index * SLICE_COUNT + slice_index
    pixels = VOXELS[volume_index, slice_index] if pixels is None else pixels
    return create_image(vendor, pixels, private_tags, **defaults | tags)


def create_enhanced_image(vendor, frames):
    """Return a multi-frame image of the (volume index, slice index, component, echo time in ms) `frames`.

    Frames other than the first echo's magnitude are offset by 1, so that a test detects their use.
    """
    frame_groups, pixels = [], []
    for volume_index, slice_index, component, echo_ms in frames:
        content = create_dataset(TemporalPositionIndex=volume_index + 1, InStackPositionNumber=slice_index + 1)
        frame_groups.append(
            create_dataset(
                FrameContentSequence=[content],
                PlanePositionSequence=[create_dataset(**get_position_tags(slice_index))],
                MRImageFrameTypeSequence=[create_dataset(ComplexImageComponent=component)],
                MREchoSequence=[create_dataset(EffectiveEchoTime=echo_ms)],
            )
        )
        pixels.append(VOXELS[volume_index, slice_index] + ((component, echo_ms) != ("MAGNITUDE", 10)))
    shared_groups = create_dataset(
        PlaneOrientationSequence=[create_dataset(**ORIENTATION_TAGS)],
        PixelMeasuresSequence=[create_dataset(**SPACING_TAGS)],
    )
    tags = {"SharedFunctionalGroupsSequence": [shared_groups], "PerFrameFunctionalGroupsSequence": frame_groups}
    return create_image(vendor, np.squeeze(pixels), SOPClassUID=EnhancedMRImageStorage, **tags)


def tile_slices(volume_index, tile_rows):
    tiles = np.zeros((TILE_COLUMNS * tile_rows, MATRIX_SIZE, MATRIX_SIZE), np.int16)
    tiles[:SLICE_COUNT] = VOXELS[volume_index]
    return np.block([list(row) for row in tiles.reshape(tile_rows, TILE_COLUMNS, MATRIX_SIZE, MATRIX_SIZE)])


def create_siemens_mosaic(volume_index, has_slice_count=True, **tags):
    """Return a mosaic without a CSA header. If `has_slice_count`, private tags give the count and table position."""
    private_tags = [
        (0x00190010, "LO", "SIEMENS MR HEADER"),
        (0x0019100A, "US", SLICE_COUNT),
        (0x00191014, "IS", [0, 0, -40]),
    ]
    tags["ImageType"] = ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]
    tags["AcquisitionMatrix"] = [MATRIX_SIZE, 0, 0, MATRIX_SIZE]
    tags["ImagePositionPatient"] = [-20 - 3 * MATRIX_SIZE, 10, 30 + 3 * MATRIX_SIZE]
    tags["AcquisitionNumber"] = volume_index + 1
    pixels = tile_slices(volume_index, tile_rows=3)
    return create_slice("SIEMENS", volume_index, 0, private_tags if has_slice_count else (), pixels, **tags)


def compress_dataset(dataset):
    dataset.compress(pydicom.uid.RLELossless)
    return dataset


def create_raw_data_object():
    dataset = create_slice("Philips", 0, 0, SOPClassUID=RawDataStorage)
    del dataset.PixelData
    return dataset


def create_ge_pepolar_slice(volume_index, slice_index):
    """Return a slice of GE's epi_pepolar sequence in mode 3, which reverses the rows of odd-indexed volumes."""
    private_tags = [(0x0019109C, "LO", "research/epi_pepolar"), (0x001910B3, "DS", 3), (0x0021104F, "SS", SLICE_COUNT)]
    pixels = VOXELS[volume_index, slice_index, :: -1 if volume_index % 2 else 1]
    return create_slice("GE MEDICAL SYSTEMS", volume_index, slice_index, private_tags, pixels)


def create_xa_split_slice(volume_index, slice_index):
    """Return a slice of the Siemens XA export that writes each volume as a separate series."""
    tags = {"SeriesInstanceUID": f"1.2.3.{volume_index}", "SeriesNumber": 7001 + volume_index}
    tags |= {"AcquisitionNumber": volume_index + 1, "ImageType": ["ORIGINAL", "M", "MFSPLIT"]}
    return create_slice("Siemens", volume_index, slice_index, FrameOfReferenceUID="1.9", **tags)


def create_xa_volume(volume_index, component="MAGNITUDE", echo_ms=10):
    frames = [(volume_index, slice_index, component, echo_ms) for slice_index in range(SLICE_COUNT)]
    return create_enhanced_image("Siemens", frames)


def create_uih_grid(volume_index):
    tiles = [create_dataset(**get_position_tags(slice_index)) for slice_index in range(SLICE_COUNT)]
    return create_slice("UIH", volume_index, 0, [(0x00651051, "SQ", tiles)], tile_slices(volume_index, tile_rows=2))


MIXED_FRAMES = [
    (volume_index, slice_index, component, echo_ms)
    for slice_index in range(SLICE_COUNT)
    for component in ("PHASE", "MAGNITUDE")
    for echo_ms in (20, 10)
    for volume_index in range(VOLUME_COUNT)
]
EXPORT_BUILDERS = {
    "constant counter": lambda: [create_slice("CANON", *indices, AcquisitionNumber=8) for indices in ALL_SLICES],
    "slice-major order": lambda: [
        create_slice("Philips", volume_index, slice_index, InstanceNumber=VOLUME_COUNT * slice_index + volume_index)
        for volume_index, slice_index in ALL_SLICES
    ],
    "no private tags": lambda: [
        create_slice("GE", *indices, ImagesInAcquisition=SLICE_COUNT) for indices in ALL_SLICES[::-1]
    ],
    "reversed polarity": lambda: [create_ge_pepolar_slice(*indices) for indices in ALL_SLICES],
    "one series per volume": lambda: [create_xa_split_slice(*indices) for indices in ALL_SLICES],
    "phase and magnitude": lambda: [
        create_xa_volume(index, component) for index in range(VOLUME_COUNT) for component in ("PHASE", "MAGNITUDE")
    ],
    "second echo first": lambda: [
        create_xa_volume(index, echo_ms=echo_ms) for index in range(VOLUME_COUNT) for echo_ms in (20, 10)
    ],
    "all frames in one file": lambda: [create_enhanced_image("Philips", MIXED_FRAMES), create_raw_data_object()],
    "one frame per enhanced file": lambda: [
        create_enhanced_image("Siemens", [(*indices, "MAGNITUDE", 10)]) for indices in ALL_SLICES
    ],
    "compressed mosaic without CSA header": lambda: [
        compress_dataset(create_siemens_mosaic(index)) for index in range(VOLUME_COUNT)
    ],
    "UIH grid": lambda: [create_uih_grid(index) for index in range(VOLUME_COUNT)],
}
"""A function that returns the data sets of the export, for each layout."""


def write_export(datasets, directory):
    """Write `datasets` as numbered files in `directory`, and return `directory`."""
    directory.mkdir(exist_ok=True)
    for number, dataset in enumerate(datasets):
        dataset.SOPInstanceUID = generate_uid()
        dataset.save_as(buffer := BytesIO(), enforce_file_format=True)
        (directory / f"{number:03d}.dcm").write_bytes(buffer.getvalue())
    return directory
