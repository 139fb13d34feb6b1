"""The version, the registry of methods, the values of enumerated options, and defaults.

This module has no heavy imports, so that `--help` and terms files load quickly.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple

VERSION = "0.3.0.dev0"


class MethodSpec(NamedTuple):
    """The registration of a method, whose `estimate_weights` maps MethodInput to MethodResult.

    Attributes:
        module_name: The module within `suel.methods`.
        requires_rows: Whether it needs the scores themselves, which a secure study never pools.
        grouping: How it gets the latent groups. "found": by clustering. "if counted": by
            clustering only if the user gives their number. "named": only if the user assigns them.
            "unused": it has none.
        uses_shrinkage: Whether it shrinks toward equal weights where sampling error could explain
            the correlations, and allows for missing values.
    """

    module_name: str
    requires_rows: bool = False
    grouping: Literal["found", "if counted", "named", "unused"] = "found"
    uses_shrinkage: bool = False


METHODS = {
    "auto": MethodSpec("auto.blend", grouping="if counted", uses_shrinkage=True),
    "mf": MethodSpec("published.mf"),
    "cqo": MethodSpec("published.cqo"),
    "eigen": MethodSpec("published.eigen"),
    "spectral": MethodSpec("spectral.likelihood", requires_rows=True, grouping="unused"),
    "average": MethodSpec("average", grouping="named"),
}
# A type checker cannot evaluate this Literal, which typer and pydantic need at run time.
if TYPE_CHECKING:
    Method = str
else:
    Method = Literal[tuple(METHODS)]
TransformKind = Literal["standard", "rank", "box-cox", "yeo-johnson"]
Clustering = Literal["hierarchical", "spectral"]
Split = Literal["columns", "rows"]
Privacy = Literal["secure", "scores"]
Match = Literal["same", "any", "cohort", "intersect"]

MAX_PREDICTORS = 5_000
# The default bound on the class imbalance of votes: |b| ≤ 1 − δ.
DEFAULT_IMBALANCE_DELTA = 0.05
# The default ε of one study.
DEFAULT_EPSILON = 1.0
# The δ of every (ε, δ) differential privacy guarantee.
PRIVACY_DELTA = 1e-6
# The default total ε that a site may spend on all its studies.
DEFAULT_EPSILON_BUDGET = 8.0
