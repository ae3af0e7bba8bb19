"""How large the decoder's stores must be for a set of rows."""

from __future__ import annotations

from typing import NamedTuple

from rlkit.engines.local.slots import bucket

PAGE = 256
"""The tokens in a page, where rows have several."""


class Sizes(NamedTuple):
    prefixes: int
    prefix_width: int
    rows: int
    pages: int
    page_size: int

    def tokens(self, row_size: int) -> int:
        """The memory, in tokens. A row's recurrent states count as ``row_size``."""
        return self.prefixes * self.prefix_width + self.rows * row_size + self.pages * self.page_size


class Demand(NamedTuple):
    """Totals over some rows.

    Attributes:
        longest: The longest tail that any may reach.
        pages: How many they need for now, if they have several each.
    """

    prefixes: int = 0
    prefix_width: int = 0
    rows: int = 0
    longest: int = 0
    pages: int = 0

    def with_row(self, new_prefix: bool, prefix: int, tail: int, final_tail: int) -> Demand:
        """``tail`` is the length that the row needs room for now."""
        prefixes = self.prefixes + new_prefix, max(self.prefix_width, prefix)
        pages = -(-min(tail, final_tail) // PAGE)
        return Demand(*prefixes, self.rows + 1, max(self.longest, final_tail), self.pages + pages)

    @property
    def whole(self) -> Sizes:
        """With one page for each row, which holds its longest tail."""
        rows = bucket(self.rows)
        return Sizes(bucket(self.prefixes), bucket(self.prefix_width), rows, rows, bucket(self.longest))

    @property
    def paged(self) -> Sizes:
        """With small pages. A graph's extra rows write to one each."""
        return self.whole._replace(pages=self.pages + bucket(self.rows) - self.rows, page_size=PAGE)
