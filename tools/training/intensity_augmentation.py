"""Intensity augmentation of whole batches. It runs on the training device, so every replay of a sample differs.

Images have the shape (batch, channels, i, j, k) and are bias-field corrected, so tissue has an intensity near 1.
"""

import torch
from torch import Tensor
from torch.nn import functional

_MAX_TEXTURE_AMPLITUDE = 0.2  # clipping keeps the edges of the donor's own anatomy out of the transferred texture
_GAIN_STRIDE = 8  # voxels between the independent values of the random gain field


def augment_contrast(images: Tensor) -> Tensor:
    """Return `images` with a random gamma, a random non-monotonic intensity ripple and a random gain per sample."""
    images = images.abs() ** _draw_normal(images, 0, 0.17).exp()
    images = images + _draw_normal(images, 0, 0.03) * torch.sin(_draw_uniform(images, 3, 8) * images)
    return images * _draw_normal(images, 1, 0.06)


def augment_gain(images: Tensor) -> Tensor:
    """Return `images` scaled by a random gain of 0.8 to 1.2 per sample."""
    return images * _draw_uniform(images, 0.8, 1.2)


def augment_texture(images: Tensor, body_masks: Tensor, is_real: Tensor) -> Tensor:
    """Return `images` with random sharpness, local gain and noise, and with the fine texture of real scans added.

    Simulated tissue is smoother and more distinct from its surroundings than real tissue. `body_masks` has the shape
    of `images` at any resolution, and `is_real` (batch,) is 1 for the samples that may donate their texture.
    """
    shape = images.shape[2:]
    detail = images - functional.avg_pool3d(images, 3, stride=1, padding=1)
    donors = torch.multinomial(is_real + 1e-6, len(images), replacement=True)
    texture = detail[donors].flip(2).clamp(-_MAX_TEXTURE_AMPLITUDE, _MAX_TEXTURE_AMPLITUDE)
    texture_gain = _draw_uniform(images, 0.2, 0.9, probability=0.4) * is_real[donors].view(-1, 1, 1, 1, 1)
    sharpening = _draw_uniform(images, -0.8, 0.4, probability=0.4)
    noise = _draw_uniform(images, 0, 0.06, probability=0.25) * torch.randn_like(images)

    gain_field = torch.randn(len(images), 1, *(side // _GAIN_STRIDE for side in shape), device=images.device)
    gain_field = functional.interpolate(gain_field, body_masks.shape[2:], mode="trilinear")
    log_gain = _draw_uniform(images, 0, 0.16, probability=0.5) * gain_field
    log_gain = log_gain + _draw_uniform(images, -0.22, 0.15, probability=0.4) * body_masks
    gain = functional.interpolate(log_gain.exp(), shape, mode="trilinear")

    is_in_field_of_view = images > 0
    return (gain * (images + sharpening * detail) + texture_gain * texture + noise) * is_in_field_of_view


def _draw_normal(images: Tensor, mean: float, sd: float) -> Tensor:
    return mean + sd * torch.randn(len(images), 1, 1, 1, 1, device=images.device)


def _draw_uniform(images: Tensor, low: float, high: float, probability: float = 1.0) -> Tensor:
    """Return one value per sample, which is uniform in [`low`, `high`) with `probability` and zero otherwise."""
    value, selector = torch.rand(2, len(images), 1, 1, 1, 1, device=images.device)
    return (low + (high - low) * value) * (selector < probability)
