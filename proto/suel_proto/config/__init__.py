"""The configuration of a study, which every party signs."""
