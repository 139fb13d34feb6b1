"""The `suel` command, the demo and LocalFederation."""

lazy from suel_tools.local.federation import LocalFederation

__all__ = ["LocalFederation"]
