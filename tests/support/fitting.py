"""Steps of a fit, taken alone."""

import numpy as np

from suel.methods.interface import MethodInput
from suel.statistics.queries import QueryExecutor, run_sync
from suel.transforms.transform import fit_and_standardise


def fit_transform(table, kind="standard"):
    return run_sync(fit_and_standardise(QueryExecutor(table), kind))[0]


def make_method_input(correlation, rows, **known):
    """Of undeclared columns that are normal, unless `known` gives another shape."""
    size = len(correlation)
    shape = {"skewness": np.zeros(size), "kurtosis": np.full(size, 3.0)}
    return MethodInput(
        correlation, np.full((size, size), rows), np.zeros(size, int), **shape | known
    )
