"""Classify columns by the words in their names."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

# The prefix of the placeholder name for an empty header cell, as in pandas.
UNNAMED = "Unnamed: "


def _parse_word_list(text: str) -> frozenset[str]:
    """Return the whitespace-separated words of `text` as a set."""
    return frozenset(text.split())


LABEL_WORDS = _parse_word_list("label labels target outcome truth groundtruth gold")
# Scores have these names too, so they mark a label only on a column of two values.
BINARY_LABEL_WORDS = _parse_word_list(
    "y class case control status response diagnosis disease affected phenotype actual observed "
    "true significant regulated pathogenic positive active event died death survived"
)
# Words for a regression model's estimate of a measured quantity.
ESTIMATE_WORDS = _parse_word_list("oof pred preds predicted prediction yhat forecast")
PREDICTION_WORDS = ESTIMATE_WORDS | _parse_word_list(
    "vote score prob proba probability model rule lf"
)
SCORE_WORDS = PREDICTION_WORDS | _parse_word_list("rank class index grade rating")
MEASUREMENT_WORDS = _parse_word_list("measured observed actual experimental")
CHROMOSOME_WORDS = _parse_word_list("chr chrom chromosome strand")
POSITION_WORDS = _parse_word_list("pos position start end stop bp coordinate")
GENE_POSITION_WORDS = _parse_word_list("aapos codonpos")
COUNT_WORDS = _parse_word_list("ct dosage")
ID_WORDS = _parse_word_list("id ids uid mrn pmid entrez entrezid geneid rsid iid")
# A column is an index if its entire name is one of these.
INDEX_NAMES = _parse_word_list(
    "index idx row rownum year date time timestamp cv rep run trial step"
)
# A column is an index if its name contains one of these.
PARTITION_WORDS = _parse_word_list(
    "fold folds kfold cvfold foldid split batch seed epoch replicate repeat shard partition"
)
AGGREGATE_NAMES = _parse_word_list("mean average avg sum total")

MIN_FAMILY_SIZE = 3


@dataclass(frozen=True)
class NameFamily:
    """Columns whose names share the prefix or suffix `affix`, such as oof in oof_knn."""

    affix: str
    members: tuple[str, ...]


def split_words(name: str) -> list[str]:
    """Split a snake_case, camelCase or spaced `name` into lower-case words and numbers."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def has_word(name: str, words: frozenset[str]) -> bool:
    """Return whether any word of the column name `name` is in `words`."""
    return not words.isdisjoint(split_words(name))


def is_id_name(name: str) -> bool:
    """Return whether `name` ends in a word for an identifier, as patient_id does."""
    words = split_words(name)
    return bool(words) and words[-1] in ID_WORDS


def is_measurement_name(name: str) -> bool:
    """Return whether the column name `name` says that its values were measured, as y_observed does.

    A longer name, or one such as observed_expected, may describe a predictor.
    """
    words = split_words(name)
    is_score = has_word(name, PREDICTION_WORDS | {"expected"})
    return len(words) <= 2 and has_word(name, MEASUREMENT_WORDS) and not is_score


def is_generated_name(name: str) -> bool:
    """Return whether `name` is a placeholder for a missing header cell: x0 or "Unnamed: 0"."""
    return bool(re.fullmatch(rf"(?:x|{UNNAMED})\d+", name))


def find_predictor_family(names: Collection[str]) -> NameFamily | None:
    """Return the largest group of `names` with a common first or last word, or None.

    The group must cover a third of `names` if that word is in PREDICTION_WORDS, and three quarters
    otherwise.
    """
    members_by_affix = defaultdict[tuple[str, int], list[str]](list)
    for name in names:
        tokens = re.split(r"[\W_]+", name.lower())
        for index in (0, -1) if len(tokens) > 1 else ():
            members_by_affix[tokens[index], index].append(name)
    families = [
        NameFamily(affix, tuple(members))
        for (affix, _), members in members_by_affix.items()
        if len(members) >= MIN_FAMILY_SIZE
        and len(members) >= len(names) * (1 / 3 if affix in PREDICTION_WORDS else 3 / 4)
    ]
    return max(families, key=lambda family: len(family.members), default=None)
