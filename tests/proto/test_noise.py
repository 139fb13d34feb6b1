"""The discrete Gaussian sampler, checked against its definition and against OpenDP's sampler."""

import numpy as np
import pytest
from scipy import stats

from suel.dp.accounting import make_gaussian_measurement
from suel_proto.mpc.noise import sample_discrete_gaussian
from suel_proto.mpc.prf import AesCtrPrg


def draw_samples(sigma, sample_count, key=0):
    """Return discrete Gaussian samples from a generator with the integer `key`."""
    return sample_discrete_gaussian(AesCtrPrg(key.to_bytes(32)), sigma, sample_count)


@pytest.mark.parametrize("sigma", [1, 2, 3, 7, 40])
def test_frequencies_match_the_probability_mass_function(sigma):
    support = np.arange(-12 * sigma, 12 * sigma + 1)
    masses = np.exp(-(support**2) / (2 * sigma**2))
    bins = np.clip(support, -4 * sigma, 4 * sigma) + 4 * sigma
    samples = draw_samples(sigma, 1_000_000)
    observed = np.bincount(bins[samples - support[0]], minlength=bins[-1] + 1)
    expected = np.bincount(bins, masses) / masses.sum() * observed.sum()
    assert stats.chisquare(observed, expected).pvalue > 1e-3


@pytest.mark.parametrize("sigma", [5, 100_003, 10**12])
def test_the_distribution_matches_opendp(sigma):
    samples = draw_samples(sigma, 200_000)
    reference_samples = make_gaussian_measurement(sigma)([0] * 10_000)
    assert stats.ks_2samp(samples, reference_samples).pvalue > 1e-7
    assert samples.std() == pytest.approx(sigma, rel=0.01)
    # Rounding a float would leave the lowest bits of a large sample unused.
    assert abs((samples & 1).mean() - 0.5) < 0.01
    assert abs(np.corrcoef(samples[1:], samples[:-1])[0, 1]) < 0.01


def test_the_key_determines_the_samples():
    samples = draw_samples(9, 99).tolist()
    assert samples == draw_samples(9, 99).tolist()
    assert samples != draw_samples(9, 99, key=1).tolist()
