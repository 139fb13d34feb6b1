"""Readers that open each supported file format or in-memory type as a `Source`."""
