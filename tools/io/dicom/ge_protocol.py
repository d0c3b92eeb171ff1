"""The slice order and the delay between volumes in GE's protocol data block, (0025,101B)."""

import re
import zlib
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

_LENGTH_PREFIX_BYTES = 4  # The block is a length, then gzipped lines of the form KEY "value".
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS
_MAX_TEXT_BYTES = 2**20
# From this (major version, revision), multiband sequences allow an even number of excitations.
_EVEN_EXCITATIONS_RELEASE = 27, 3


class GeProtocol(NamedTuple):
    """The timing parameters of a GE functional series."""

    is_interleaved: bool
    delay_s: float
    """The pause after each volume of a Multiphase series, which RepetitionTime omits."""


@lru_cache(maxsize=4)
def parse_protocol_block(block: bytes) -> GeProtocol | None:
    """Return the timing in `block`, or None if it is unreadable or describes neither fMRI nor Multiphase EPI."""
    try:
        text = zlib.decompressobj(_GZIP_WINDOW_BITS).decompress(block[_LENGTH_PREFIX_BYTES:], _MAX_TEXT_BYTES)
    except zlib.error:
        return None
    values = dict(re.findall(r'^(\w+) "(.*)"', text.decode("latin-1"), re.MULTILINE))
    imaging_options = values.get("IOPT", "")
    is_multiphase = "MPh" in imaging_options
    if values.get("SLICEORDER") not in ("0", "1") or not (is_multiphase or "FMRI" in imaging_options):
        return None
    delay_text = values.get("DELACQNOAV", "")
    has_fixed_delay = is_multiphase and values.get("MPHVAR", "0") == "0" and re.fullmatch(r"\d*\.?\d+", delay_text)
    return GeProtocol(values["SLICEORDER"] == "1", float(delay_text) if has_fixed_delay else 0.0)


@lru_cache(maxsize=4)
def compute_slice_fractions(
    slice_count: int, is_interleaved: bool, multiband_factor: int, software_versions: str
) -> np.ndarray:
    """Return the (`slice_count`,) excitation times as fractions of RepetitionTime, in the order of InstanceNumber."""
    excitation_count = ceil(slice_count / multiband_factor)
    has_even_multiband_count = multiband_factor > 1 and excitation_count % 2 == 0
    release = re.search(r"(\d+)\.\d+_(?:R(\d+))?", software_versions)
    if has_even_multiband_count and release and (int(release[1]), int(release[2] or 0)) < _EVEN_EXCITATIONS_RELEASE:
        excitation_count += 1
        has_even_multiband_count = False
    order = np.arange(excitation_count)
    if is_interleaved:
        order = np.r_[order[::2], order[1::2]]
        if has_even_multiband_count and excitation_count > 2:
            # The last two excitations are swapped, so that no slice directly precedes its neighbour in the next band.
            order[-2:] = order[-2:][::-1].copy()
    return np.resize(np.argsort(order), slice_count) / excitation_count
