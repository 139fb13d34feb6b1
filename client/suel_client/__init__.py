"""The client that a site runs: it connects to the coordinator and keeps its scores private."""

lazy from suel_client.api import budget, join, preview
lazy from suel_client.data.outcome import Outcome
lazy from suel_client.data.predictors import Predictors

__all__ = ["Outcome", "Predictors", "budget", "join", "preview"]
