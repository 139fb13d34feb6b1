"""report.html: a self-contained page that needs no network and is readable without JavaScript."""

from suel.report.page import render

__all__ = ["render"]
