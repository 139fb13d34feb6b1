"""DisplayTable: a small table that renders as plain text, as HTML and in a Rich terminal."""

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import Literal

lazy from rich import box
lazy from rich.console import Group, RenderableType
lazy from rich.table import Table
lazy from rich.text import Text

# Columns with these headings hold names and are left-aligned. All others hold numbers.
_TEXT_COLUMNS = ("predictor", "source", "method")


@dataclass(frozen=True)
class DisplayTable:
    """A table of formatted cells.

    Attributes:
        title: The line above the table.
        columns: The cells of each column, by heading.
        notes: The lines below the table.
    """

    title: str
    columns: dict[str, list[str]]
    notes: list[str]

    def to_text(self) -> str:
        """Return the title, the columns padded with spaces, and the notes, as plain text."""
        padded_columns = []
        for heading, cells in self.columns.items():
            alignment = "<" if heading in _TEXT_COLUMNS else ">"
            width = max(map(len, [heading, *cells]))
            padded_columns.append([f"{cell:{alignment}{width}}" for cell in [heading, *cells]])
        lines = ["  ".join(row).rstrip() for row in zip(*padded_columns, strict=True)]
        return "\n".join([self.title, *lines, *self.notes])

    def to_html(self) -> str:
        """Return the title, the table and the notes as an escaped HTML fragment for a notebook."""

        def render_row(tag: str, cells: Iterable[str]) -> str:
            """Return the `cells` of one row as aligned HTML elements, whose `tag` is td or th."""
            return "".join(
                f'<{tag} style="text-align:{_get_alignment(heading)}">{escape(cell)}</{tag}>'
                for heading, cell in zip(self.columns, cells, strict=True)
            )

        rows = zip(*self.columns.values(), strict=True)
        header = render_row("th", self.columns)
        body = "".join(f"<tr>{render_row('td', cells)}</tr>" for cells in rows)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        # The CSS classes stop a notebook from typesetting names with dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.title)}</b></p>'
            f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
            f"{notes}</div>"
        )

    def __rich__(self) -> RenderableType:
        """Return the title, the table and the notes for Rich to print, with markup disabled."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in self.columns:
            table.add_column(
                heading,
                justify=_get_alignment(heading),
                overflow="fold",
                no_wrap=heading not in _TEXT_COLUMNS,
            )
        for cells in zip(*self.columns.values(), strict=True):
            table.add_row(*map(Text, cells))
        return Group(Text(self.title, style="bold"), table, *map(Text, self.notes))


def _get_alignment(heading: str) -> Literal["left", "right"]:
    """Return the horizontal alignment of the column with this `heading`."""
    return "left" if heading in _TEXT_COLUMNS else "right"
