"""Party identities, the trust store, and the key agreement of each attempt."""
