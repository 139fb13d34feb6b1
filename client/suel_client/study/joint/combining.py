"""How a model of either kind splits into the sites' parts, for joint scores."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from suel.arrays import Bools, Floats
from suel.binary.model import Model
from suel.methods.missing_values import (
    compute_missing_value_scale,
    compute_subset_weights,
    stack_factor_contributions,
)
from suel.multiclass.model import ClassModel
from suel.tables.table import Table
from suel_client.context import compute_weights_digest


@dataclass(frozen=True)
class Own:
    """A site's (rows, D) `plain` parts, and those with the votes' weights `capped`.

    `present` (rows, M) has its predictors that add to a row, which is `stretch`ed over the others.
    The site counts for a row that it has `scored`. With classes, to abstain is to answer.
    """

    digest: str
    plain: Floats
    capped: Floats
    present: Bools
    stretch: Floats
    scored: Bools


class Scores:
    """A yes/no model's. Its tables hold z."""

    width, step = 1, 1.0

    def __init__(self, model: Model) -> None:
        self._model, self.weights = model, np.array(list(model.weights.values()))
        self.gaps = stack_factor_contributions(model.gaps, list(model.weights))

    def own(self, z: Table, weights: Floats) -> Own:
        model, parts = self._model, stack_factor_contributions(self._model.gaps, z.names)
        assert model.transform
        # Noise can give weight to a constant column, which hides nothing.
        live = np.array([column.curve != "constant" for column in model.transform.columns])
        capped = replace(model, weights=dict(zip(model.weights, weights, strict=True)))
        sums, held = [np.empty((3, 0))], [np.empty((0, len(live)), bool)]
        # Ledgers hold parts made from z in single precision, and a repeat must equal them.
        for block in (block.astype(np.float32).astype(np.float64) for block in z.iter_blocks()):
            plain, present = model.compute_partial_scores(z.names, block), ~np.isnan(block)
            less = (
                plain
                if capped.weights == model.weights
                else capped.compute_partial_scores(z.names, block)
            )
            sums.append(np.array([plain, less, compute_missing_value_scale(present, parts)]))
            held.append(present & live)
        (first, second, third), adding = np.hstack(sums), np.vstack(held)
        return Own(
            compute_weights_digest(model),
            first[:, np.newaxis],
            second[:, np.newaxis],
            adding,
            third,
            np.asarray(adding.any(1)),
        )

    def alone(self, z: Table) -> Floats:
        """(rows, 1) from the site's own columns."""
        model, own = self._model, np.isin(list(self._model.weights), z.names)
        found = compute_subset_weights(self.weights, model.correlation, own)
        model = replace(
            model,
            weights={
                **model.weights,
                **dict(zip(compress(model.weights, own), found, strict=True)),
            },
        )
        scores = z.iter_mapped_blocks(
            lambda x: np.where(np.isnan(x).all(1), np.nan, model.compute_partial_scores(z.names, x))
        )
        return np.concatenate(list(scores))[:, np.newaxis]

    def finished(self, sums: Floats) -> Floats:
        return sums[:, 0]


class Classes:
    """A model of classes, with parts that are scaled to add up to a variance of about 1."""

    gaps = None

    def __init__(self, model: ClassModel) -> None:
        self._model, self.width = model, len(model.classes)
        self.step = self.width / (2 * (self.width - 1) ** 0.5)
        weights = np.array(list(model.weights.values())) / (2 * self.step)
        self._scale = max(float(weights @ model.correlation @ weights), 1e-6) ** 0.5
        self.weights = weights / self._scale

    def own(self, x: Table, weights: Floats) -> Own:
        own = np.isin(
            list(self._model.coefficients),
            list(self._model.study.columns if self._model.study else ()),
        )
        names, size = list(compress(self._model.coefficients, own)), self.width
        matrix = self._model.stack_coefficients(names) / self._scale
        kept = np.divide(weights, self.weights, np.ones(len(own)), where=self.weights != 0)[own]
        voters = np.repeat(np.eye(len(names)), size, axis=0)
        every = np.hstack([matrix, matrix * np.repeat(kept, size)[:, np.newaxis], voters])
        sums = np.concatenate(
            list(x.iter_mapped_blocks(lambda block: np.nan_to_num(block) @ every))
        )
        plain, capped, given = np.hsplit(sums, [size, 2 * size])
        return Own(
            compute_weights_digest(self._model),
            plain,
            capped,
            given > 0,
            np.ones(len(sums)),
            np.ones(len(sums), bool),
        )

    def alone(self, x: Table) -> Floats:
        own = self.own(x, self.weights)
        return np.where(own.present.any(1, keepdims=True), own.plain, np.nan)

    def finished(self, sums: Floats) -> Floats:
        return self._model.reduce_two_class_scores(sums * self._scale + self._model.intercepts)
