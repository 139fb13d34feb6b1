"""The result that a site gets from a study."""

from dataclasses import dataclass, field

import polars as pl

from suel.arrays import Bools, Floats
from suel.model.base import EnsembleModel
from suel.model.study import StudyRecord


@dataclass(frozen=True)
class Outcome:
    """Holds a study's model, and one score for each row of the site's table.

    Attributes:
        model: The fitted model, with this site's transforms.
        ids: The IDs in the table's order, or None if it has none.
        scores: The scores in the table's order, with NaN for a row that has none. With classes
            they are as for `ClassModel.score`. In a column study they are None unless the site
            is a recipient of joint scores.
        stored: Whether the study ran earlier, so that this comes from the site's ledger.
        matched: Which rows took part, if a cohort or an intersection left out some of a
            recipient's rows. Otherwise None.
    """

    model: EnsembleModel
    ids: pl.Series | None = field(repr=False)
    scores: Floats | None = field(repr=False)
    stored: bool = False
    matched: Bools | None = field(default=None, repr=False)

    @property
    def study(self) -> StudyRecord:
        """Return the model's record of the study: its participants, terms and disclosures."""
        assert self.model.study
        return self.model.study
