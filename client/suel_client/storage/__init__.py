"""A site's persistent state: its keys, ledger, privacy budget and audit log."""
