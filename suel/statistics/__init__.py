"""Additive statistics of a table's rows, the executors that compute them, and ranking metrics."""
