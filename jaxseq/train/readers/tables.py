"""CSV and TSV, whatever the separator and whatever stands above the header."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from jaxseq.train.readers.lines import Malformed, Record, plain

HEADER_LINES = 50


def read_table(lines: Iterator[str], columns: Sequence[str], tabs_first: bool) -> Iterator[Record]:
    """Yields the text column and, if `columns` names a second one, the label."""
    top = list(islice(lines, HEADER_LINES))
    found = find_header(top, columns, "\t,;|" if tabs_first else ",;\t|")
    if found is None:
        line, first = next(((n, x.strip()) for n, x in enumerate(top, 1) if x.strip()), (1, ""))
        wanted = " and ".join(f"`{name}`" for name in columns)
        raise Malformed(
            line,
            f"no header names {wanted}; the file starts with {first[:80]!r}. "
            "`data.text` and `data.label` choose the columns",
        )
    start, separator, header = found
    for name in columns:
        if header.count(plain(name)) > 1:
            raise Malformed(start, f"the header has `{name}` more than once")
    text, *label = (header.index(plain(name)) for name in columns)
    width = max(index for index, name in enumerate(header, 1) if name)
    for line, cells in _rows(chain(top[start:], lines), start + 1, separator):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
            hint = f"; quote a text that contains {separator!r}" if len(cells) > width else ""
            raise Malformed(line, f"the row has {len(cells)} cells and the header {width}{hint}")
        if plain(cells[text]) == header[text] and list(map(plain, cells[:width])) == header[:width]:
            raise Malformed(line, "the header is repeated here")
        yield Record(line, cells[text], cells[label[0]] if label else None)


def find_header(
    top: Sequence[str], columns: Sequence[str], separators: str = ",;\t|"
) -> tuple[int, str, list[str]] | None:
    """The first line that names all the columns: its number, its separator and its names."""
    wanted = set(map(plain, columns))
    for number, line in enumerate(top, 1):
        for separator in separators if len(line) < csv.field_size_limit() else "":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if wanted <= set(header := list(map(plain, names))):
                return number, separator, header
    return None


def _rows(lines: Iterable[str], first: int, separator: str) -> Iterable[tuple[int, list[str]]]:
    if separator != "\t":
        return _quoted_rows(lines, first, separator)
    # Spreadsheets quote the cells of a TSV file, and most scripts write quotes as plain text.
    lines = list(lines)
    try:
        rows = list(_quoted_rows(lines, first, separator))
    except Malformed:
        return [(n, line.rstrip("\n").split("\t")) for n, line in enumerate(lines, first)]
    for line, cells in rows:
        if any("\t" in cell and "\n" in cell for cell in cells):
            raise Malformed(line, "a quote here swallows the next row, or it may be plain text")
    return rows


def _quoted_rows(
    lines: Iterable[str], first: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        cause = (
            "a cell is too long"
            if "limit" in str(error)
            else "a quote is misplaced or never closed"
        )
        raise Malformed(line, f"{cause} ({error})") from None
