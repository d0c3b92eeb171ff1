"""Corrects two artefacts that affect whole slices: signal dropout, and the stripes of a k-space spike."""

from functools import lru_cache

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter, median_filter

_MIN_SIDE_VOXELS = 16  # smaller volumes have too few voxels for either statistic
_WINDOW_VOXELS = 32  # stripes cover the whole slice, so a central window of this side detects them
_MEDIAN_SLICE_COUNT = 7  # a slice is compared with the median of this many, so up to three of them can be corrupted
_GAIN_SAMPLE_SIDE = 18  # voxels along each side of a slice from which its mean is estimated
_MAX_DROPOUT_GAIN = 0.7
_MIN_SPIKE_FREQUENCY = 0.06  # cycles per voxel; anatomy dominates lower frequencies
_SPIKE_RATIO = 6.5  # of the spectral peak over the level in neighbouring slices and at neighbouring frequencies
_MIN_STRIPE_AMPLITUDE = 0.2  # relative to the window's mean signal; anatomy and ringing give weaker peaks
_NOTCH_RATIO = 2.5  # in a slice with a spike, spectral values are limited to this multiple of the clean slices'


def correct_slice_artefacts(data: np.ndarray) -> np.ndarray:
    """Return the (ni, nj, nk) volume `data` with its corrupted slices along k corrected, or `data` if it has none."""
    if min(data.shape[:2]) < _MIN_SIDE_VOXELS or data.shape[2] < _MEDIAN_SLICE_COUNT:
        return data
    has_spike = _detect_spikes(data)
    if has_spike.any() and not has_spike.all():
        data = _remove_stripes(data, has_spike)
    gains = _estimate_slice_gains(data)
    has_dropout = gains < _MAX_DROPOUT_GAIN
    return _fill_dropout(data, gains, has_dropout) if has_dropout.any() else data


def _estimate_slice_gains(data: np.ndarray) -> np.ndarray:
    """Return the (nk,) mean signal of each slice relative to its neighbours' median, or 1 where that median is 0."""
    step = max(min(data.shape[:2]) // _GAIN_SAMPLE_SIDE, 1)
    means = np.abs(data[::step, ::step], dtype=np.float32).mean((0, 1))
    expected = median_filter(means, _MEDIAN_SLICE_COUNT, mode="reflect")
    return np.divide(means, expected, out=np.ones_like(means), where=expected > 0)


def _fill_dropout(data: np.ndarray, gains: np.ndarray, has_dropout: np.ndarray) -> np.ndarray:
    """Return a copy of `data` with the lost signal taken from the nearest clean slices. Scaling would amplify noise."""
    corrected = data.astype(np.float32)
    for index in np.flatnonzero(has_dropout).tolist():
        neighbours = data.take(_find_clean_neighbours(has_dropout, index), axis=2)
        corrected[:, :, index] += (1 - gains[index]) * neighbours.mean(2)
    return corrected


def _find_clean_neighbours(is_corrupted: np.ndarray, index: int) -> np.ndarray:
    """Return the indices of the two slices nearest to `index` that are not flagged in `is_corrupted`."""
    clean_indices = np.flatnonzero(~is_corrupted)
    return clean_indices[np.argsort(np.abs(clean_indices - index), kind="stable")[:2]]


def _detect_spikes(data: np.ndarray) -> np.ndarray:
    """Return (nk,) flags for the slices whose spectrum has a narrow peak that the neighbouring slices lack."""
    ni, nj = (min(length, _WINDOW_VOXELS) for length in data.shape[:2])
    first_i, first_j = (data.shape[0] - ni) // 2, (data.shape[1] - nj) // 2
    window = data[first_i : first_i + ni, first_j : first_j + nj].transpose(2, 0, 1).astype(np.float32, order="C")
    mean_signal = np.abs(window).mean()
    taper, high_frequency_indices, rings = _describe_window(ni, nj)
    window -= window.mean((1, 2), keepdims=True)
    window *= taper
    spectra = np.abs(fft.rfft2(window)).reshape(len(window), -1).take(high_frequency_indices, axis=1)
    # The clean spectrum is modelled as a slice's own level times a profile over the frequency's magnitude.
    profile = (np.bincount(rings, spectra.mean(0)) / np.maximum(np.bincount(rings), 1))[rings]
    whitened = spectra / np.maximum(profile, np.finfo(np.float32).tiny).astype(np.float32)
    peak_indices = whitened.argmax(1)
    slices = np.arange(len(window))
    neighbours = np.clip(slices[:, None] + [-2, -1, 1, 2], 0, len(window) - 1)
    neighbour_level = np.sort(whitened[neighbours, peak_indices[:, None]])[:, 1:3].mean(1)  # their median
    is_peak = whitened[slices, peak_indices] > _SPIKE_RATIO * np.maximum(whitened.mean(1), neighbour_level / 2)
    amplitudes = 2 * spectra[slices, peak_indices] / taper.sum()
    return is_peak & (amplitudes > _MIN_STRIPE_AMPLITUDE * mean_signal)


@lru_cache(maxsize=8)
def _describe_window(ni: int, nj: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (`ni`, `nj`) taper, the flat indices of the frequencies that are searched, and their ring numbers."""
    frequencies = np.hypot(fft.fftfreq(ni)[:, None], fft.rfftfreq(nj)).ravel()
    indices = np.flatnonzero(frequencies > _MIN_SPIKE_FREQUENCY)
    rings = np.round(frequencies[indices] * _WINDOW_VOXELS).astype(int)
    return np.outer(np.hamming(ni), np.hamming(nj)).astype(np.float32), indices, rings


def _remove_stripes(data: np.ndarray, has_spike: np.ndarray) -> np.ndarray:
    """Return a copy of `data` in which the spectral peaks of the flagged slices come from the nearest clean slices."""
    corrected = data.astype(np.float32)
    for index in np.flatnonzero(has_spike).tolist():
        nearest = _find_clean_neighbours(has_spike, index)
        spectrum = fft.rfft2(corrected[:, :, index])
        clean_spectra = fft.rfft2(corrected[:, :, nearest], axes=(0, 1))
        limit = _NOTCH_RATIO * maximum_filter(np.abs(clean_spectra).mean(2), 3)
        is_spike = maximum_filter(np.abs(spectrum) > limit, 3)
        is_spike[0, 0] = True  # in a magnitude image, the stripes also raise the mean
        spectrum[is_spike] = clean_spectra.mean(2)[is_spike]
        corrected[:, :, index] = fft.irfft2(spectrum, data.shape[:2])
    return corrected
