"""The CSV of rows to label. It may hold someone's work, so no label in it is ever lost."""

import io
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from suel.arrays import Ints
from suel.errors import InputError
from suel.files import open_atomic
from suel.io.columns.ids import strip_formula_escape
from suel.tables.table import Table
from suel_tools.output.destinations import InputPaths, check_editable_file
from suel_tools.output.rows import write_rows

UNLABELLED_PATTERN = rb"id,label\n(.*,\n)*\Z"
# As a spreadsheet saves it: with its separator, any more columns, and its line end.
HEADER_PATTERN = rb'(?:\xef\xbb\xbf)?"?id"?([,;\t])"?label"?((?:\1[^\r\n]*)?)(\r?\n)'


@dataclass(frozen=True)
class LabelSheet:
    """The file at `path` that `suel suggest` writes. Its `existing_content` is kept."""

    path: Path
    existing_content: bytes = b""

    @classmethod
    def from_path(cls, path: Path, labels: Path | None, inputs: InputPaths) -> LabelSheet:
        """Return the sheet to write at `path`, or raise InputError if that would lose data.

        If `path` is the `labels` file, rows are appended to it. Any other file must have no labels,
        and be none of the `inputs`.
        """
        if labels and path.is_file() and labels.is_file() and path.samefile(labels):
            if not re.match(HEADER_PATTERN, content := path.read_bytes()):
                raise InputError(
                    f"Rows cannot be added to {path}, which is no CSV that starts with id,label. "
                    "Choose another -o, and copy the new labels across."
                )
            return cls(path, content)
        if str(path) != "-":
            try:
                check_editable_file(path, UNLABELLED_PATTERN, inputs, byte_count=-1)
            except InputError as error:
                raise InputError(
                    f"{error} To add to a file of labels, give it to --labels."
                ) from None
        return cls(path)

    @property
    def unlabelled_count(self) -> int:
        """An upper bound on the rows that were listed before and left without a label."""
        return int((~self._listed_rows["label"].is_in(["0", "1"]).fill_null(False)).sum())

    def append_rows(self, table: Table, row_indices: Ints, max_count: int) -> int:
        """Add the IDs of up to `max_count` `row_indices` of `table` that are not yet listed.

        Returns the number of rows added.
        """
        ids = (
            table.ids().gather(row_indices) if table.ids else pl.Series(row_indices).cast(pl.String)
        )
        listed = self._listed_rows["id"]
        ids = ids.filter(
            ~ids.is_in(pl.concat([listed, strip_formula_escape(listed)]).implode())
        ).head(max_count)
        separator, extra_columns, line_ending = self._csv_layout
        empty_columns = dict.fromkeys(["label", *map(str, range(extra_columns.count(separator)))])
        rows, buffer = pl.DataFrame({"id": ids, **empty_columns}), io.BytesIO()
        write_rows(buffer, rows, header=not self.existing_content, separator=separator.decode())
        text = buffer.getvalue()
        if self.existing_content:
            text = self.existing_content.rstrip(b"\r\n") + (b"\n" + text).replace(
                b"\n", line_ending
            )
        if str(self.path) == "-":
            sys.stdout.buffer.write(text)
        else:
            with open_atomic(self.path) as file:
                file.write(text)
        return len(ids)

    @property
    def _csv_layout(self) -> tuple[bytes, ...]:
        """The separator, any further header cells, and the line ending of the existing content."""
        header = re.match(HEADER_PATTERN, self.existing_content)
        return header.groups() if header else (b",", b"", b"\n")

    @property
    def _listed_rows(self) -> pl.DataFrame:
        """The rows of the existing content, as text."""
        text, separator = self.existing_content or b"id,label\n", self._csv_layout[0].decode()
        return pl.read_csv(text, separator=separator, infer_schema=False, encoding="utf8-lossy")
