"""A log-mel spectrogram: PyTorch's short-time transform, against gathered frames and a real FFT."""

import jax.numpy as jnp
import numpy as np
import torch

from param_decomp import parity

SIZE, HOP = 32, 8


@parity.from_torch
def reference(wave, filters):
    window = torch.hann_window(SIZE, dtype=wave.dtype)
    spectrum = torch.stft(wave, SIZE, HOP, window=window, return_complex=True)
    logs = torch.clamp(filters @ spectrum.abs() ** 2, min=1e-10).log10()
    return (torch.maximum(logs, logs.max() - 8) + 4) / 4


def candidate(wave, filters):
    padded = jnp.pad(wave, SIZE // 2, mode="reflect")
    offsets = HOP * jnp.arange(1 + len(wave) // HOP)
    frames = padded[offsets[:, None] + jnp.arange(SIZE)]
    taper = jnp.hanning(SIZE + 1)[:-1]
    bins = jnp.fft.rfft(frames * taper)
    power = bins.real**2 + bins.imag**2
    bands = jnp.einsum("tf,mf->mt", power, filters)
    levels = jnp.log10(jnp.maximum(bands, 1e-10))
    levels = jnp.clip(levels, min=levels.max() - 8)
    return levels / 4 + 1


def arguments():
    rng = np.random.default_rng(4)
    centres = np.geomspace(2, 14, 6)[:, None]
    filters = np.maximum(0, 1 - np.abs(np.arange(SIZE // 2 + 1) - centres) / 3)
    return rng.normal(size=96), filters
