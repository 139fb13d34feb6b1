"""The discrete Gaussian sampler of Canonne, Kamath and Steinke (2020), vectorized.

It is exact: every step compares integers, and no floating-point arithmetic is involved.
"""

from collections.abc import Callable

import numpy as np

from suel.arrays import Bools, Ints
from suel_proto.mpc.field import RandomSource

# Given indices into an array of probabilities, draws a new Bernoulli sample for each.
type BernoulliSampler = Callable[[Ints], Bools]

MAX_PROPOSALS = 1 << 16


def sample_discrete_gaussian(source: RandomSource, sigma: int, sample_count: int) -> Ints:
    """Draw `sample_count` integers x from `source`, with P(x) proportional to exp(−x² / 2`sigma`²).

    It uses rejection sampling, with discrete Laplace proposals.
    """
    samples = np.empty(0, np.int64)
    while (missing_count := sample_count - len(samples)) > 0:
        # Nearly half of the proposals survive both rejection steps.
        proposal_count = min(missing_count * 9 // 4 + 16, MAX_PROPOSALS)
        proposals = _sample_discrete_laplace(source, sigma, proposal_count)
        distances = np.abs(np.abs(proposals) - sigma)
        samples = np.r_[samples, proposals[_sample_acceptance(source, sigma, distances)]]
    return samples[:sample_count]


def _sample_discrete_laplace(source: RandomSource, scale: int, proposal_count: int) -> Ints:
    """Draw at most `proposal_count` integers x, with P(x) proportional to exp(−|x| / `scale`)."""
    # The magnitude is remainder + quotient · scale. Accept a uniform remainder with probability
    # exp(−remainder / scale).
    remainders = _sample_uniform_below(source, scale, proposal_count)

    def sample_bernoulli(indices: Ints) -> Bools:
        """Return True with probability remainder / scale, for the remainders at `indices`."""
        outcomes: Bools = _sample_uniform_below(source, scale, len(indices)) < remainders[indices]
        return outcomes

    magnitudes = remainders[_sample_bernoulli_exp(source, sample_bernoulli, proposal_count)]
    # The quotient is geometric: it keeps growing with probability exp(−1).
    active = np.arange(len(magnitudes))
    while len(active):
        active = active[_sample_bernoulli_exp(source, lambda indices: indices >= 0, len(active))]
        magnitudes[active] += scale
    is_negative = _sample_uniform_below(source, 2, len(magnitudes)) > 0
    # Reject −0, which would double the probability of zero.
    is_accepted = (magnitudes > 0) | ~is_negative
    samples: Ints = np.where(is_negative, -magnitudes, magnitudes)[is_accepted]
    return samples


def _sample_acceptance(source: RandomSource, sigma: int, distances: Ints) -> Bools:
    """Return True with probability exp(−d² / 2`sigma`²), for each d in `distances`.

    With m = ⌊d / σ⌋ + 1, that is the probability that m² independent trials all succeed, each with
    probability exp(−(d / mσ)² / 2). That exponent is below 1, as `_sample_bernoulli_exp` requires.
    """
    m = distances // sigma + 1
    is_accepted = np.ones(len(m), bool)
    active = np.arange(len(m))
    trial_count = 0

    def sample_bernoulli(indices: Ints) -> Bools:
        """Return True with probability (d / mσ)² / 2, for the active distances at `indices`."""
        distance = distances[active[indices]]
        bound = m[active[indices]] * sigma
        first = _sample_uniform_below(source, bound, len(indices)) < distance
        second = _sample_uniform_below(source, 2 * bound, len(indices)) < distance
        outcomes: Bools = first & second
        return outcomes

    while len(active):
        is_accepted[active] = _sample_bernoulli_exp(source, sample_bernoulli, len(active))
        trial_count += 1
        active = active[is_accepted[active] & (m[active] ** 2 > trial_count)]
    return is_accepted


def _sample_bernoulli_exp(
    source: RandomSource, sample_bernoulli: BernoulliSampler, sample_count: int
) -> Bools:
    """Draw `sample_count` Bernoulli(exp(−γ)) samples, given a sampler of Bernoulli(γ) for γ ≤ 1.

    It draws Bernoulli(γ / k) for k = 1, 2, … until the first failure, and returns whether that k is
    odd.
    """
    is_odd = np.ones(sample_count, bool)
    active = np.arange(sample_count)
    k = 1
    while len(active):
        if k > 1:
            active = active[_sample_uniform_below(source, k, len(active)) == 0]
        active = active[sample_bernoulli(active)]
        k += 1
        is_odd[active] = k % 2
    return is_odd


def _sample_uniform_below(source: RandomSource, bound: Ints | int, sample_count: int) -> Ints:
    """Draw `sample_count` exactly uniform integers in [0, `bound`), with one bound or one each."""
    divisor = np.iinfo(np.int64).max // bound
    # Redraw the batch if any word lies beyond the last multiple of its bound, to avoid bias.
    while True:
        random_integers = (source.generate_words(sample_count) >> np.uint64(1)).view(np.int64)
        samples: Ints = random_integers // divisor
        if (samples < bound).all():
            return samples
