"""Fourier transforms and complex arithmetic."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..family import COMPLEX, FULL, Array, Family, Random, narrowed


def long_convolution(x: Array, taps: Array, v: str = "") -> Array:
    """A causal filter as long as its signal."""
    n = len(x)
    if v == "direct":
        return jnp.convolve(x, taps)[:n]
    if v == "tail cut":
        taps = taps.at[3 * n // 4 :].set(0)
    if v == "bfloat16 taps":
        taps = narrowed(taps)
    if v == "complex transform":
        return jnp.fft.ifft(jnp.fft.fft(x, 2 * n) * jnp.fft.fft(taps, 2 * n)).real[:n]
    size = {"circular": n, "more padding": 3 * n}.get(v, 2 * n)
    spectrum = jnp.fft.rfft(x, size) * jnp.fft.rfft(taps, size)
    return jnp.fft.irfft(spectrum.at[-1].set(0) if v == "Nyquist bin dropped" else spectrum, size)[:n]


def spectrogram(x: Array, v: str = "") -> Array:
    """Log power in bands of four bins, from frames of 32 samples."""
    window = np.hanning(32) if v == "symmetric window" else np.hanning(33)[:-1]
    starts = np.arange(0, len(x) - 32, 16) + (v == "frames off by one")
    frames = x[starts[:, None] + np.arange(32)] * window.astype(x.dtype)
    if v == "DFT matrix":
        basis = np.exp(-2j * np.pi * np.outer(np.arange(32), np.arange(17)) / 32)
        spectrum = lax.complex(frames @ basis.real.astype(x.dtype), frames @ basis.imag.astype(x.dtype))
    else:
        spectrum = jnp.fft.rfft(frames[:, ::-1] if v == "time reversed" else frames)
    power = spectrum.real**2 + spectrum.imag**2 if v == "parts squared" else jnp.abs(spectrum) ** 2
    bands = power[:, 1:].reshape(len(frames), 4, 4).sum(-1) + (1e-5 if v == "higher floor" else 1e-6)
    return jnp.log(bands) * (4.343 if v == "rounded constant" else 10 / float(np.log(10)))


def wave_packet(psi: Array, potential: Array, v: str = "") -> Array:
    """Six split steps of the Schrodinger equation."""
    dt, n = 0.05, len(psi)
    numbers = np.arange(n) / n if v == "no negative frequencies" else np.fft.fftfreq(n)
    kinetic = np.exp(-0.5j * dt * (2 * (3.1416 if v == "pi as 3.1416" else np.pi) * 4 * numbers) ** 2)
    drift = lambda psi: jnp.fft.ifft(kinetic.astype(psi.dtype) * jnp.fft.fft(psi))
    phase = (dt if v == "sign of the potential" else -dt) / 2 * potential
    kick = lax.complex(jnp.cos(phase), jnp.sin(phase)) if v == "Euler's formula" else jnp.exp(1j * phase)
    if v == "kicks merged":
        return kick * drift(lax.fori_loop(0, 5, lambda _, psi: jnp.exp(2j * phase) * drift(psi), kick * psi))
    if v == "first-order splitting":
        return lax.fori_loop(0, 6, lambda _, psi: drift(kick * kick * psi), psi)
    return lax.fori_loop(0, 6, lambda _, psi: kick * drift(kick * psi), psi)


def _wave_packet_port(psi: np.ndarray, potential: np.ndarray) -> np.ndarray:
    kinetic = np.exp(-0.025j * (8 * np.pi * np.fft.fftfreq(len(psi))) ** 2).astype(psi.dtype)
    kick = np.exp(-0.025j * potential)
    for _ in range(6):
        psi = kick * np.fft.ifft(kinetic * np.fft.fft(kick * psi))
    return psi


def _packet(rng: Random, scale: float) -> tuple[np.ndarray, np.ndarray]:
    x = np.linspace(-4, 4, 64)
    return scale * np.exp(-np.square(x - rng.normal()) / 2 + 2j * rng.normal() * x), x**2 + rng.random(64)


FAMILIES = [
    Family(
        long_convolution,
        lambda rng, s: (s * rng.normal(size=64), rng.normal(size=64) * np.exp(-np.arange(64) / 8)),
        rewrites=("direct", "complex transform", "more padding"),
        bugs=("tail cut", "Nyquist bin dropped", "circular"),
        precision_bugs=("bfloat16 taps",),
        dtypes=FULL,
        scales=(1e-8, 1, 1e8),
        port=lambda x, taps: np.convolve(x, taps)[: len(x)],
    ),
    Family(
        spectrogram,
        lambda rng, s: (s * (np.sin(rng.uniform(0.3, 2) * np.arange(200)) + rng.normal(0, 0.1, 200)),),
        rewrites=("DFT matrix", "time reversed", "parts squared"),
        bugs=("rounded constant", "higher floor", "symmetric window", "frames off by one"),
        dtypes=("float32",),
        scales=(1e-2, 0.1, 1),
    ),
    Family(
        wave_packet,
        _packet,
        rewrites=("Euler's formula", "kicks merged"),
        bugs=("pi as 3.1416", "first-order splitting", "sign of the potential", "no negative frequencies"),
        dtypes=COMPLEX,
        scales=(1e-5, 1, 1e5),
        port=_wave_packet_port,
    ),
]
