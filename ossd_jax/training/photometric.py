"""Photometric augmentation: colour, sharpness, noise, compression and shadows."""

import math

import cv2
import numpy as np
from jaxtyping import UInt8

type RgbImage = UInt8[np.ndarray, "height width 3"]


def _jitter_sharpness(image: RgbImage, rng: np.random.Generator) -> RgbImage:
    """Simulates a coarser sensor, a soft lens or a sharpening filter."""
    choice = rng.random()
    if choice < 0.25:
        factor = rng.uniform(0.5, 0.9)
        downsampled = cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
        interpolation = cv2.INTER_LINEAR if rng.random() < 0.5 else cv2.INTER_CUBIC
        return cv2.resize(downsampled, image.shape[1::-1], interpolation=interpolation)
    if choice < 0.33:
        return cv2.GaussianBlur(image, (5, 5), rng.uniform(0.4, 1.1))
    if choice < 0.6:
        amount = rng.uniform(0.3, 1.5)
        return cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (5, 5), 1.0), -amount, 0)
    return image


def _jitter_colour(image: RgbImage, rng: np.random.Generator) -> RgbImage:
    """Changes the saturation, exposure, haze and white balance."""
    saturation = 0.0 if rng.random() < 0.08 else rng.uniform(0.5, 1.6)
    colour_matrix = saturation * np.eye(3) + (1 - saturation) / 3
    if rng.random() < 0.1:
        colour_matrix = colour_matrix[rng.permutation(3)]
    image = cv2.transform(image, colour_matrix)

    gamma = math.exp(rng.uniform(-0.4, 0.3))
    contrast = math.exp(rng.uniform(-0.45, 0.35)) * rng.uniform(0.93, 1.07, 3)
    # Contrast is scaled about the image's mean, so that a dark scene is not clipped to black.
    mean = (image[::8, ::8].mean() / 255) ** gamma
    offset = rng.uniform(-0.3 * mean, 0.15) + rng.uniform(-0.02, 0.02, 3)
    levels = (np.linspace(0, 1, 256)[:, None] ** gamma - mean) * contrast + mean + offset
    lookup_table = np.clip(levels * 255 + 0.5, 0, 255).astype(np.uint8)
    return cv2.LUT(image, lookup_table[None])


def jitter_photometry(image: RgbImage, rng: np.random.Generator) -> RgbImage:
    """Applies random sharpness, colour, noise and JPEG augmentation to `image`, drawing from `rng`."""
    image = _jitter_sharpness(image, rng)
    image = _jitter_colour(image, rng)
    if rng.random() < 0.15:
        amplitude = int(rng.integers(2, 10))
        noise = rng.integers(-amplitude, amplitude + 1, image.shape, dtype=np.int16)
        image = np.clip(image + noise, 0, 255).astype(np.uint8)
    if rng.random() < 0.15:
        _, encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 90))])
        image = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    return image


def add_shadow(image: RgbImage, rng: np.random.Generator) -> RgbImage:
    """Adds a sharp shadow, tinted blue by skylight, or soft glare to a region of `image` drawn from `rng`."""
    noise = rng.standard_normal((3, 3), np.float32)
    smooth_noise = cv2.resize(noise, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    if rng.random() < 0.75:
        opacity = np.clip(smooth_noise * 12, 0, 1)
        overlay = cv2.transform(image, np.diag([0.9, 1, 1.2]) * rng.uniform(0.2, 0.6))
    else:
        opacity = np.clip(smooth_noise, 0, 1)
        overlay = cv2.convertScaleAbs(image, alpha=1.2, beta=rng.uniform(30, 90))
    return cv2.blendLinear(overlay, image, opacity, 1 - opacity)
