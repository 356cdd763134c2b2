"""CSV and TSV, whatever the separator and whatever stands above the header."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from typing import NamedTuple

from jaxseq.train.readers.lines import Malformed, Record, plain

HEADER_LINES = 50
SEPARATORS = ",;\t|"
type Row = tuple[int, list[str]]
type Reread = Callable[[], Iterator[str]]


class _Header(NamedTuple):
    line: int
    height: int  # A quoted name may hold line breaks.
    separator: str
    cells: list[str]
    title: list[str]  # The lines above it.

    @property
    def names(self) -> list[str]:
        return list(map(plain, self.cells))

    @property
    def width(self) -> int:
        """The columns up to the last that has a name."""
        return max(index for index, name in enumerate(self.names, 1) if name)

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator. Otherwise, spaces belong to the cells."""
        return self.width > 1 and all(x.startswith(" ") for x in self.cells[1 : self.width])


def read_table(
    lines: Iterator[str],
    columns: Sequence[str],
    *,
    labelled: bool,
    tabs_first: bool,
    reread: Reread | None,
) -> Iterator[Record]:
    """Yields the two `columns`, the text and the label. The second is optional unless `labelled`.

    `reread` gives the lines again from the start, and is `None` for a pipe.
    """
    needed = columns[: 1 + labelled]
    header, lines = _find_header(lines, needed, "\t,;|" if tabs_first else SEPARATORS)
    names, width = header.names, header.width
    for name in needed:
        if names.count(plain(name)) > 1:
            raise Malformed(header.line, f"the header has `{name}` more than once")
    text, label = (names.index(x) if x in names else None for x in map(plain, columns))
    assert text is not None
    labels_above = _labels_above(header, label)
    rows = _tab_rows(lines, header, reread) if header.separator == "\t" else _rows(lines, header)
    both, first_surplus = set(map(plain, columns)), None
    for line, cells in rows:
        # A lone `""` is how CSV tells an empty text from an empty line.
        if not any(map(str.strip, cells)) and not (cells == [""] and len(names) == 1):
            continue
        # Some programs end every row with a separator. In one row alone, it is part of a text.
        surplus = max(len(cells) - len(names), 0)
        first_surplus = surplus if first_surplus is None else first_surplus
        if len(cells) < width or any(map(str.strip, cells[width:])) or surplus != first_surplus:
            raise Malformed(line, _explain_count(len(cells), header, first_surplus))
        if plain(cells[text]) in both:
            found = list(map(plain, cells))
            if found[:width] == names[:width] or (len(both) == 2 and both <= set(found)):
                raise Malformed(line, "the header is repeated here")
        if labels_above and label is not None and cells[label].strip() in labels_above:
            raise _row_above(labels_above[cells[label].strip()], header)
        yield Record(line, cells[text], cells[label] if labelled and label is not None else None)


def names_columns(line: str, columns: Sequence[str]) -> bool:
    """Whether a line could be a header with all of `columns`."""
    wanted = set(map(plain, columns))
    return any(wanted <= set(map(plain, _split([line], x, spaced=True)[0])) for x in SEPARATORS)


def _split(lines: Iterable[str], separator: str, *, spaced: bool) -> tuple[list[str], int]:
    """The cells of the first row, which may not be one, and the number of lines that it takes."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced)
    try:
        return next(reader, []), reader.line_num
    except csv.Error:
        return [], 1


def _find_header(
    lines: Iterator[str], columns: Sequence[str], separators: str
) -> tuple[_Header, Iterator[str]]:
    """The first row that names all the columns, and the lines below it."""
    wanted, top = set(map(plain, columns)), list[str]()

    def lines_from(index: int) -> Iterator[str]:
        """Reads no further than it must, since the next line of a pipe may be long in coming."""
        yield from top[index:]
        for line in islice(lines, HEADER_LINES - len(top)):
            top.append(line)
            yield line

    for index in range(HEADER_LINES):
        for separator in separators:
            for spaced in False, True:
                cells, height = _split(lines_from(index), separator, spaced=spaced)
                if wanted <= set(map(plain, cells)):
                    cells = [" " * spaced + cell for cell in cells]
                    header = _Header(index + 1, height, separator, cells, top[:index])
                    return header, chain(top[index + height :], lines)
    line, first = next(((n, x.strip()) for n, x in enumerate(top, 1) if x.strip()), (1, ""))
    start = f"starts with {first[:80]!r}" if first else "is empty"
    raise Malformed(
        line,
        f"no header names {' and '.join(f'`{name}`' for name in columns)} in the first "
        f"{HEADER_LINES} lines; the file {start}. `data.text` and `data.label` choose the columns",
    )


def _labels_above(header: _Header, label: int | None) -> dict[str, int]:
    """What the title has in the label's column, by line. A real label there marks a lost row."""
    rows = [_split([x], header.separator, spaced=header.is_spaced)[0] for x in header.title]
    filled = [
        (line, cells)
        for line, cells in enumerate(rows, 1)
        if len(cells) >= header.width and cells[header.width - 1].strip()
    ]
    if label is not None:
        return {cells[label].strip(): line for line, cells in filled if cells[label].strip()}
    # With no labels to go by, a title is narrower than the table, or an empty row sets it apart.
    if filled and filled[-1][0] == len(rows) and not header.title[-1].startswith("sep="):
        raise _row_above(len(rows), header)
    return {}


def _row_above(line: int, header: _Header) -> Malformed:
    return Malformed(
        line,
        f"this looks like a row, but the header is below it, on line {header.line}; "
        "move the header to the top",
    )


def _explain_count(count: int, header: _Header, first_surplus: int) -> str:
    cause = f"the row has {count} cells and the header {header.width}"
    if first_surplus and count != len(header.cells) + first_surplus:
        cause += f", but the first row has {len(header.cells) + first_surplus}"
    if count < header.width:
        return cause
    return f"{cause}; quote a text that contains {header.separator!r}, and name every column"


def _rows(lines: Iterable[str], header: _Header, first: int | None = None) -> Iterator[Row]:
    """Reads as RFC 4180 says. `first` is the number of the first of `lines`."""
    reader = csv.reader(
        lines, delimiter=header.separator, strict=True, skipinitialspace=header.is_spaced
    )
    line = first = first or header.line + header.height
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        too_long = "a cell is too long, or its quote is never closed"
        cause = too_long if "limit" in str(error) else "a quote is misplaced or never closed"
        raise Malformed(line, f"{cause} ({error})") from None


def _tab_rows(lines: Iterator[str], header: _Header, reread: Reread | None) -> Iterator[Row]:
    """Spreadsheets quote the cells of a TSV file, and most scripts write quotes as plain text.

    Quotes are text unless all of them are well formed. In a pipe, the first quoted row decides.
    """
    numbered = enumerate(lines, header.line + header.height)
    for number, line in numbered:
        if not any(cell.lstrip(" ").startswith('"') for cell in line.split("\t")):
            yield number, _plain_cells(line, header)
            continue
        rest: Iterator[str] = chain([line], lines)
        if reread:
            quoted = _is_well_formed(_rows(islice(reread(), number - 1, None), header))
        else:
            rest, ahead = tee(rest)
            quoted = _is_well_formed(islice(_rows(ahead, header), 1))
            del ahead  # It would keep every later line in memory.
        if quoted:
            yield from (_check_quoted(row, header) for row in _rows(rest, header, number))
        else:
            yield from ((n, _plain_cells(x, header)) for n, x in enumerate(rest, number))
        return


def _plain_cells(line: str, header: _Header) -> list[str]:
    cells = line.rstrip("\n").split("\t") if line != "\n" else []
    return [cell.lstrip(" ") for cell in cells] if header.is_spaced else cells


def _is_well_formed(rows: Iterable[Row]) -> bool:
    try:
        for _ in rows:
            pass
    except Malformed:
        return False
    return True


def _check_quoted(row: Row, header: _Header) -> Row:
    """Refuses a quoted line break if the lines could just as well be rows with stray quotes."""
    line, cells = row
    if any("\n" in cell and ("\t" in cell or header.width == 1) for cell in cells):
        raise Malformed(
            line, "a quote here swallows the next row, or it may be plain text; save it as CSV"
        )
    return row
