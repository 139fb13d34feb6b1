"""The sufficient statistic of a multiclass fit: how often each two answers occur in one row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from suel.arrays import Floats
from suel.statistics.moments import Moments
from suel.tables.table import Table

# A floor on the variance of a predictor's answers, so that a constant one has correlations of 0.
MIN_VARIANCE = 1e-6


@dataclass(frozen=True)
class CooccurrenceCounts:
    """Sums over rows of the products of answers, which are additive across chunks and sites.

    Predictor i's answer x_i is a vector over the K classes: its probabilities, a one-hot vote, or
    all zeros for an abstention.

    Attributes:
        names: Names of the M predictors.
        row_count: Number of rows that were summed.
        products: (M, K, M, K) sum of x_ia × x_jb.
        noise_std: Standard deviation that a private study's noise adds to a pair's agreement count.
        label_counts: (M, K, K) sum of x_ia over the rows of each label, discounted for any noise.
            Only a study with labels has it.
    """

    names: tuple[str, ...]
    row_count: int
    products: Floats
    noise_std: float = 0.0
    label_counts: Floats | None = None

    @classmethod
    def from_table(cls, table: Table) -> CooccurrenceCounts:
        """Compute the counts in one pass over the multiclass `table`."""
        answers = table.sparse_matrix
        if answers is not None and answers.nnz < answers.shape[0] * answers.shape[1] / 16:
            row_count = answers.shape[0]
            products = (answers.T @ answers).toarray()
        else:
            totals = table.sum_blocks(_compute_block_products)
            row_count = int(totals[-1])
            products = totals[:-1]
        shape = (len(table.predictor_names), len(table.classes))
        return cls(table.predictor_names, row_count, products.reshape(*shape, *shape))

    @cached_property
    def overlap_counts(self) -> Floats:
        """(M, M) number of rows that both predictors answer."""
        counts: Floats = self.products.sum((1, 3))
        return counts

    @cached_property
    def pairwise_means(self) -> Floats:
        """(M, M, K) mean answer of the first predictor, over the rows that both answer."""
        answer_sums = self.products.sum(3).swapaxes(1, 2)
        means: Floats = answer_sums / self._nonzero_overlap_counts[:, :, np.newaxis]
        return means

    @property
    def answer_marginals(self) -> Floats:
        """(M, K) mean answer of each predictor, over the rows that it answers."""
        return self.pairwise_means.diagonal().T

    @cached_property
    def covariance(self) -> Floats:
        """(M, M) covariance of two predictors' answers, summed over the classes."""
        agreement_rates = np.einsum("ikjk->ij", self.products) / self._nonzero_overlap_counts
        chance_rates = np.vecdot(self.pairwise_means, self.pairwise_means.swapaxes(0, 1))
        covariance: Floats = agreement_rates - chance_rates
        return covariance

    def to_moments(self) -> Moments:
        """Return Moments that pool the K one-versus-rest problems, for the binary methods.

        With two classes they are the Moments of the single binary problem.
        """
        overlap_counts = np.rint(self.overlap_counts).astype(np.int64)
        answer_std = np.sqrt(np.maximum(np.diag(self.covariance), MIN_VARIANCE))
        correlation = (self.covariance / np.outer(answer_std, answer_std)).clip(-1, 1)
        np.fill_diagonal(correlation, 1)
        sums_of_squares = np.diag(self.overlap_counts) * answer_std**2
        correlation_noise_std = self.noise_std / max(float(np.mean(sums_of_squares)), 1)
        return Moments(
            self.names,
            self.row_count,
            overlap_counts,
            correlation * overlap_counts,
            self._estimate_skewness_and_kurtosis(answer_std) * np.diag(overlap_counts),
            correlation_noise_std,
        )

    def _estimate_skewness_and_kurtosis(self, answer_std: Floats) -> Floats:
        """Return the (2, M) skewness and kurtosis of answers with (M,) standard deviations.

        Votes between two classes have a Bernoulli distribution's. All others get a normal's.
        """
        normal_moments: Floats = np.outer([0, 3], np.ones(len(answer_std)))
        if self.products.shape[1] != 2:
            return normal_moments
        rate = self.answer_marginals[:, 1].clip(1e-9, 1 - 1e-9)
        skewness = (1 - 2 * rate) / np.sqrt(rate * (1 - rate))
        # The variance summed over both classes reaches 2 p (1 - p) only for one-hot votes.
        is_vote = answer_std**2 > 1.99 * rate * (1 - rate)
        return np.where(is_vote, [skewness, 1 + skewness**2], normal_moments)

    @property
    def _nonzero_overlap_counts(self) -> Floats:
        """(M, M) `overlap_counts` with a small positive floor, for use as a divisor."""
        return np.maximum(self.overlap_counts, 1e-9)


def _compute_block_products(block: Floats) -> Floats:
    """Return the flattened Gram matrix of the (rows, M × K) `block`, followed by its row count."""
    return np.append(block.T @ block, len(block))
