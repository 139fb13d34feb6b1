"""Expand the key=value column of variant files: INFO in a VCF, and Extra in VEP's output."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import polars as pl

from suel.io.source import Chunk, Source, check_column_count

VCF_SIGNATURE = b"##fileformat=VCF"

_FLAG_REASON = "a flag"
_VARIANT_ID_COLUMNS = ("CHROM", "POS", "REF", "ALT")
# Fields that describe the variant call and not the variant's effect.
_RESERVED_FIELDS = (
    # Reserved by the VCF standard.
    "ID QUAL FILTER AA AC AD ADF ADR AF AN BQ CIGAR DB DP END H2 H3 MQ MQ0 NS SB SOMATIC"
    # Added by GATK.
    " FS QD SOR MLEAC MLEAF VQSLOD BaseQRankSum MQRankSum ReadPosRankSum ExcessHet"
    # The standard's other flags, and its fields for structural variants and tandem repeats.
    " VALIDATED 1000G IMPRECISE NOVEL SVTYPE SVLEN SVCLAIM CIPOS CIEND CILEN HOMLEN HOMSEQ BKPTID"
    " MEINFO METRANS DGVID DBVARID DBRIPID MATEID PARID EVENT EVENTTYPE DPADJ CN CNADJ CICN CICNADJ"
    " RN RUS RUL RUC RB CIRUC CIRB RUB"
)
# Captures the key of a per-transcript field, such as CSQ, and its |-separated subfield names.
_TRANSCRIPT_DECLARATION = r'^##INFO=<ID=(\w+),.*?(?:Format: |annotations: \')([^"\']+\|[^"\']+)'


def expand_annotation_fields(source: Source, first_block: bytes) -> Source:
    """Return a VCF or VEP `source` with its INFO or Extra column split into one column per field.

    The fields are those that `first_block`, the start of the file, declares or contains. A source
    in any other format is returned unchanged.
    """
    columns = set(source.header)
    is_vcf = first_block.startswith(VCF_SIGNATURE) and columns >= {*_VARIANT_ID_COLUMNS, "INFO"}
    is_vep = columns >= {"Uploaded_variation", "Extra"}
    if not (is_vcf or is_vep):
        return source
    info_column = "INFO" if is_vcf else "Extra"
    leading_columns = source.header[: source.header.index(info_column)]

    text = first_block.decode(errors="replace")
    subfields_by_key = {
        key: [name.strip() for name in names.split("|")]
        for key, names in re.findall(_TRANSCRIPT_DECLARATION, text, re.M)
    }
    declared_keys = re.findall(r"^##INFO=<ID=([^,>]+)" if is_vcf else r"^## (\S+) : ", text, re.M)
    observed_keys = re.findall(r"[\t;]([A-Za-z_][\w.+-]*)=", text)
    exclusion_reasons = _find_non_score_fields(text)
    fields = {
        key: _extract_field(info_column, key, is_flag=exclusion_reasons.get(key) == _FLAG_REASON)
        for key in dict.fromkeys([*declared_keys, *observed_keys])
        if key not in (*subfields_by_key, *leading_columns)
    }
    set_aside = {key: reason for key, reason in exclusion_reasons.items() if key in fields}
    for key, subfields in subfields_by_key.items():
        for index, name in enumerate(subfields):
            unique_name = f"{key}_{name}" if name in (*leading_columns, *fields) else name
            fields[unique_name] = _extract_transcript_subfield(info_column, key, index)
    check_column_count(len(fields), source.display_name)

    def iter_chunks(verbatim_columns: Collection[str]) -> Iterator[Chunk]:
        """Yield the chunks of `source` with the fields expanded, and `verbatim_columns` as text."""
        for chunk in source.iter_chunks({*verbatim_columns, info_column}):
            frame = chunk.frame.select(pl.selectors.by_name(leading_columns), **fields)
            yield replace(chunk, frame=frame)

    header = (*leading_columns, *fields)
    if is_vcf:
        reserved_names = (name for name in _RESERVED_FIELDS.split() if name in header)
        set_aside |= dict.fromkeys(reserved_names, "describes the call")
    return replace(
        source,
        header=header,
        iter_chunks=iter_chunks,
        decimal_mark=".",
        id_columns=_VARIANT_ID_COLUMNS if is_vcf else (),
        set_aside=set_aside,
        header_from_rows=True,
        data_dependencies=(),
    )


def _find_non_score_fields(text: str) -> dict[str, str]:
    """Return the INFO keys that the VCF header `text` declares as flags or tuples, with the reason.

    Type=String does not rule out a score, because annotators declare numeric scores that way.
    """
    reasons = {}
    for key, declaration in re.findall(r'^##INFO=<ID=([^,>]+)([^"\n]*)', text, re.M):
        if re.search(r",\s*(?:Type=Flag|Number=0)\b", declaration):
            reasons[key] = _FLAG_REASON
        elif number := re.search(r",\s*(Number=(?:[RG]|[2-9]|[1-9]\d+))\b", declaration):
            reasons[key] = f"declared as a tuple ({number[1]})"
    return reasons


def _extract_field(info_column: str, key: str, *, is_flag: bool) -> pl.Expr:
    """Return an expression for the values of `key` in `info_column`, joined by semicolons.

    If `is_flag`, a row without a value gets "1" if the key is present, and "0" otherwise.
    """
    values = _extract_raw_value(info_column, key).str.replace_all(",", ";", literal=True)
    if not is_flag:
        return values
    is_present = pl.col(info_column).str.contains(rf"(?:^|;){pl.escape_regex(key)}(?:;|$)")
    return values.fill_null(is_present.fill_null(False).cast(pl.UInt8).cast(pl.String))


def _extract_transcript_subfield(info_column: str, key: str, index: int) -> pl.Expr:
    """Return an expression for subfield `index` of all transcripts in `key`, joined by semicolons.

    In `info_column`, commas separate the transcripts and | separates their subfields.
    """
    transcripts = _extract_raw_value(info_column, key).str.split(",")
    subfield = pl.element().str.split("|").list.get(index, null_on_oob=True).replace("", None)
    return transcripts.list.eval(subfield).list.join(";").replace("", None)


def _extract_raw_value(info_column: str, key: str) -> pl.Expr:
    """Return an expression for the text after `key=` in `info_column`, or null if it is absent."""
    return pl.col(info_column).str.extract(rf"(?:^|;){pl.escape_regex(key)}=([^;]*)")
