"""Burgers' equation by spectral Runge-Kutta steps: full NumPy transforms, against real ones in a loop."""

import jax
import jax.numpy as jnp
import numpy as np

POINTS, STEPS, DT, VISCOSITY = 32, 6, 0.04, 0.05


def reference(field):
    k = np.fft.fftfreq(POINTS, 1 / POINTS)

    def rate(u):
        change = -0.5j * k * (np.abs(k) < POINTS / 3) * np.fft.fft(u * u) - VISCOSITY * k**2 * np.fft.fft(u)
        return np.fft.ifft(change).real.astype(u.dtype)

    u = np.asarray(field)
    for _ in range(STEPS):
        a = rate(u)
        b = rate(u + DT / 2 * a)
        c = rate(u + DT / 2 * b)
        u = u + DT / 6 * (a + 2 * b + 2 * c + rate(u + DT * c))
    return u


def tendency(modes):
    waves = jnp.fft.rfftfreq(POINTS, d=1 / POINTS)
    velocity = jnp.fft.irfft(modes)
    flux = jnp.fft.rfft(velocity**2 / 2)
    flux = jnp.where(waves < POINTS / 3, flux, 0)
    return -1j * waves * flux - VISCOSITY * waves**2 * modes


def advance(_, modes):
    k1 = DT * tendency(modes)
    k2 = DT * tendency(modes + k1 / 2)
    k3 = DT * tendency(modes + k2 / 2)
    k4 = DT * tendency(modes + k3)
    return modes + (k1 + k4) / 6 + (k2 + k3) / 3


def candidate(field):
    return jnp.fft.irfft(jax.lax.fori_loop(0, STEPS, advance, jnp.fft.rfft(field)))


def arguments():
    grid = 2 * np.pi * np.arange(POINTS) / POINTS
    return (np.sin(grid) + 0.3 * np.random.default_rng(4).normal(size=(2, POINTS)),)
