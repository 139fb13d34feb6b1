"""Normalizes IDs for `--fold-ids`, and detects IDs that differ in case or punctuation."""

import polars as pl

PUNCTUATION_PATTERN = r"[^\p{L}\p{N}\p{M}]"
# An ID format counts once this fraction of the sample uses it. Gene names stay below it.
MIN_VARIANT_FRACTION = 0.03
MAX_SAMPLE_SIZE = 20_000


def normalize_ids(ids: pl.Series) -> pl.Series:
    """Return `ids` in Unicode NFKC and lower case, with only letters, digits and marks kept."""
    return ids.str.normalize("NFKC").str.to_lowercase().str.replace_all(PUNCTUATION_PATTERN, "")


def detect_mixed_id_formats(ids: pl.Series) -> tuple[str, ...]:
    """Return a warning if `ids` of one normalized length mix cases or punctuation, else ().

    It examines an evenly spaced sample. The warning quotes no ID, since it goes into the dry run's
    report and the model.
    """
    sample = ids.gather_every(1 + len(ids) // MAX_SAMPLE_SIZE)
    frame = pl.DataFrame({"id": sample, "length": normalize_ids(sample).str.len_chars()})
    has_lower = pl.col("id").str.contains(r"\p{Ll}")
    has_upper = pl.col("id").str.contains(r"\p{Lu}")
    # Each expression sorts the IDs into two variants, or gives null for an ID that is neither.
    variants = {
        "in upper and in lower case": pl.when(has_lower | has_upper).then(has_upper),
        "with and without punctuation": pl.col("id").str.contains(PUNCTUATION_PATTERN),
    }
    for description, variant in variants.items():
        counts = frame.group_by("length", variant=variant).len().drop_nulls()
        frequent = counts.filter(pl.col("len") >= MIN_VARIANT_FRACTION * len(sample))
        if frequent["length"].is_duplicated().any():
            return (
                f"This site's IDs are spelled in mixed ways, {description}, so some may not match "
                "the other sites'. Correct them, or have all sites give --fold-ids.",
            )
    return ()
