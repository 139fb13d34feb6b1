"""Rank and combine predictors' scores without labels."""

from suel.errors import InputError, PeerError, RefusedError, SuelError
lazy import suel.datasets as datasets
lazy from suel.api import fit
lazy from suel.binary.model import Model
lazy from suel.estimator import SUEL
lazy from suel.io import read
lazy from suel.loading import load
lazy from suel.multiclass.model import ClassModel
lazy from suel.tables.table import Table

__all__ = ["InputError", "PeerError", "RefusedError", "SuelError"]
__all__ += ["SUEL", "ClassModel", "Model", "Table", "datasets", "fit", "load", "read"]
