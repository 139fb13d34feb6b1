"""Imports and cached values that every simulated site needs, loaded once by the fork server."""

import gc
from importlib import import_module

MODULES = ("suel_client.api", "suel.io.table_reader", "suel.methods.auto.blend")

gc.disable()
for module in (*MODULES, "suel_tools.local.simulation"):
    import_module(module)
import_module("suel_proto.config.study_config").StudyConfig().fit_rho  # noqa: B018
# Garbage collection would touch these objects, and make each site copy their pages.
gc.freeze()
gc.enable()
