"""Draw one party's discrete Gaussian noise for one study, and account for its privacy cost."""

import hmac
from hashlib import sha256
from math import prod, sqrt

import numpy as np

from suel.arrays import Ints
from suel.dp.accounting import calibrate_noise_std, compute_rho_cost
from suel.statistics.queries import Query
from suel_proto.mpc.noise import sample_discrete_gaussian
from suel_proto.mpc.prf import AesCtrPrg

# The mean of a padding count, in standard deviations of its noise.
PADDING_OFFSET_STDS = 7


class NoiseSampler:
    """Derive noise from a seed and a draw counter, so that a retry draws the same values.

    In a sum over parties, the noise of any `honest_count` of them meets the guarantee. A query
    that `is_local` stays at its site, which therefore adds all of its noise.

    Args:
        seed: The secret that the ledger stores for the study.
        rho: The zero-concentrated privacy budget of the queries on scores.
        party_count: The number of parties that add noise to a sum.
        honest_count: The number of them that are assumed not to collude.
        label_rho: The budget of the queries on labels.
    """

    def __init__(
        self, seed: bytes, rho: float, party_count: int, honest_count: int, label_rho: float = 0.0
    ) -> None:
        """Start with no draws and no budget spent."""
        self._seed = seed
        self._rho = rho
        self._label_rho = label_rho
        self._party_count = party_count
        self._honest_count = honest_count
        self._sum_context = ""
        self.draw_count = 0
        self.spent_rho = 0.0

    @property
    def seed_token(self) -> bytes:
        """Return a public token that shows whether the seed has changed, and nothing else."""
        return self._derive_key("token")

    @property
    def shuffle_key(self) -> bytes:
        """Return this party's part of the key that permutes the rows, equal in every attempt."""
        return self._derive_key("shuffle")

    def bind_sums(self, context: bytes) -> None:
        """Make later noise for sums over parties depend on `context`. Local noise does not."""
        self._sum_context = f" in {sha256(context).hexdigest()}"

    def get_party_std(self, query: Query, *, is_local: bool) -> int:
        """Return the standard deviation of the noise that one party adds to a cell of `query`."""
        rho = self._label_rho if query.uses_labels else self._rho
        honest_count = 1 if is_local else self._honest_count
        return calibrate_noise_std(query.sensitivity, query.budget_fraction * rho, honest_count)

    def get_total_std(self, query: Query, *, is_local: bool) -> float:
        """Return the standard deviation of all parties' noise together in a cell of `query`."""
        party_count = 1 if is_local else self._party_count
        return self.get_party_std(query, is_local=is_local) * sqrt(party_count)

    def get_padding_offset(self, query: Query, *, is_local: bool) -> int:
        """Return the mean of one party's padding for the count `query`.

        It is large enough that the offset plus the noise is practically never negative.
        """
        return PADDING_OFFSET_STDS * self.get_party_std(query, is_local=is_local)

    def add_noise(self, query: Query, values: Ints, *, is_local: bool) -> Ints:
        """Return `values` plus the next draw of noise, and add its cost to `spent_rho`.

        Args:
            query: Gives the sensitivity and the fraction of the budget.
            values: This party's int64 contribution, an (M, M) matrix if `query` is pairwise.
            is_local: Whether no other party adds noise to the result.

        Returns:
            An array of the same shape, or for a pairwise query the packed upper triangle, with
            twice the noise variance on the diagonal.

        Raises:
            RuntimeError: The draw would exceed the study's budget.
            TypeError: `values` is not int64.
        """
        noise_std = self.get_party_std(query, is_local=is_local)
        honest_std = noise_std * sqrt(1 if is_local else self._honest_count)
        self.spent_rho += compute_rho_cost(query.sensitivity, honest_std)
        total_rho = self._rho + self._label_rho
        if self.spent_rho > total_rho:
            raise RuntimeError(
                f"Query {query.name!r} raises spent_rho to {self.spent_rho:.4g}, above "
                f"{total_rho=:.4g}."
            )
        if values.dtype != np.int64:
            raise TypeError(
                f"Query {query.name!r} requires int64 values, got dtype {values.dtype}."
            )

        self.draw_count += 1
        context = "" if is_local else self._sum_context
        prg = AesCtrPrg(self._derive_key(f"draw {self.draw_count}{context}"))
        if not query.pairwise:
            noise = sample_discrete_gaussian(prg, noise_std, prod(values.shape))
            return values + noise.reshape(values.shape)
        size = len(values)
        triangle = np.triu_indices(size)
        noise = sample_discrete_gaussian(prg, noise_std, size + len(triangle[0]))
        noisy_values: Ints = (values + np.diag(noise[:size]))[triangle] + noise[size:]
        return noisy_values

    def draw_padding(self, query: Query, *, is_local: bool) -> tuple[int, int]:
        """Return a random number of dummy rows that hides the count `query`, and its mean."""
        offset = self.get_padding_offset(query, is_local=is_local)
        padding = self.add_noise(query, np.array([offset]), is_local=is_local)
        return max(int(padding[0]), 0), offset

    def _derive_key(self, purpose: str) -> bytes:
        """Return the 32-byte HMAC of `purpose` under the seed."""
        return hmac.digest(self._seed, purpose.encode(), "sha256")
