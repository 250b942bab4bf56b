"""Detect the format of one file, and open it as an `InputTable`."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rankbench.data.database import Database, quote_identifier, quote_literal, quote_path
from rankbench.data.readers.archives import detect_zip_format
from rankbench.data.readers.delimited import open_delimited
from rankbench.data.readers.header import RoleColumns, describes_events
from rankbench.data.readers.limits import MAX_COLUMNS, MAX_JSON_OBJECT_BYTES
from rankbench.data.readers.table import FileScan, InputTable, build_source
from rankbench.data.readers.text import convert_to_utf8
from rankbench.data.readers.workbook import convert_sheet_to_tsv
from rankbench.errors import InputError
from rankbench.spec.data import DataSpec

_FORMAT_BY_MAGIC = {b"PAR1": "parquet", b"\xd0\xcf\x11\xe0": "excel"}
_MATRIX_MARKET_MAGIC = "%%MatrixMarket"
_MAPPING_PATTERN = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*[\[{]')
_RECORDS_HINT = "Write one object per row, for example with pandas' to_json(orient='records')."


def open_table(
    database: Database,
    label: str,
    path: Path,
    workspace: Path,
    spec: DataSpec,
    roles: RoleColumns,
    template: InputTable | None,
) -> InputTable:
    """Open a file of any format. The arguments are those of `open_delimited`."""
    container = _detect_container(path)
    file_format, text_path = spec.format or container, workspace / "text"
    if spec.sheet and file_format != "excel":
        raise InputError(f"{label} is not a workbook, so data.sheet does not apply. Remove it.")
    if file_format == "parquet":
        return open_parquet(database, label, path)
    if file_format == "matrix" and container:
        return _open_matrix(database, label, path, workspace, is_text=False)
    if file_format == "excel":
        notes = convert_sheet_to_tsv(path, text_path, spec.sheet, roles)
        spec = spec.model_copy(update={"separator": "\t", "format": "delimited", "quote": True})
    else:
        text_path, notes = convert_to_utf8(path, text_path, spec.encoding)
    file_format = file_format or _detect_text_format(path, text_path)
    if file_format == "json":
        if not describes_events(roles):
            text_path = _convert_json_mapping(label, text_path, workspace / "records")
        table = _open_json(database, label, text_path)
    elif file_format == "matrix":
        table = _open_matrix(database, label, text_path, workspace, is_text=True)
    else:
        table = open_delimited(database, label, text_path, workspace, spec, roles, template)
    table.notes[:0] = notes
    return table


def is_plain_text(path: Path) -> bool:
    """Return whether a file is text, compressed or not, rather than a binary format."""
    return _detect_container(path) is None


def _detect_container(path: Path) -> str | None:
    with path.open("rb") as stream:
        return _FORMAT_BY_MAGIC.get(stream.read(4)) or detect_zip_format(path)


def _detect_text_format(path: Path, text_path: Path) -> str:
    with text_path.open(encoding="utf-8") as stream:
        prefix = "".join(stream.read(1000).split())
    has_json_suffix = {".json", ".jsonl", ".ndjson"} & set(path.suffixes[-2:])
    if (has_json_suffix and prefix) or prefix.startswith(('{"', '[{"')):
        return "json"
    return "matrix" if prefix.startswith(_MATRIX_MARKET_MAGIC) else "delimited"


def open_parquet(database: Database, label: str, path: Path) -> InputTable:
    options = ", hive_partitioning = false, union_by_name = true"
    return open_typed(database, FileScan(label, "read_parquet", quote_path(path), options, ()))


def open_typed(database: Database, scan: FileScan) -> InputTable:
    """Open a source with typed columns, by casting them to text."""
    names, expressions, float_lists = [], [], dict[str | None, str]()
    query = f"DESCRIBE FROM {scan.function}([{scan.target}]{scan.options})"
    for name, column_type, *_ in database.execute(query).fetchall():
        text = f"{quote_identifier(name)}::VARCHAR"
        if column_type in ("DOUBLE", "FLOAT"):
            # pandas stores integer ids as floats if some are missing: 17850.0 is the id 17850.
            text = f"nullif(regexp_replace({text}, '\\.0$', ''), 'nan')"
        elif column_type.startswith(("DOUBLE[", "FLOAT[")) and column_type.count("[") == 1:
            float_lists[text] = quote_identifier(name)
        names.append(name)
        expressions.append(text)
    has_header = names != [str(column) for column in range(len(names))]
    scan = replace(scan, expressions=tuple(expressions), float_lists=float_lists)
    return InputTable(database, [scan], names if has_header else None)


def _open_matrix(
    database: Database, label: str, path: Path, workspace: Path, is_text: bool
) -> InputTable:
    """Open a users x items matrix in the Matrix Market format, or in SciPy's .npz format."""
    from scipy import io, sparse

    try:
        # An entry takes at least two bytes, and mmread allocates what the header declares.
        if is_text and io.mminfo(path)[2] > path.stat().st_size:
            raise ValueError("it has fewer entries than its header declares")
        with path.open("rb") as stream:
            matrix = io.mmread(stream, spmatrix=False) if is_text else sparse.load_npz(stream)
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        matrix = sparse.coo_array(matrix)
        users, items = (indices[matrix.data != 0] + int(is_text) for indices in matrix.coords)
        weights = matrix.data[matrix.data != 0].astype(np.float64)
    except Exception as error:  # SciPy passes on the errors of its parsers and of zipfile
        raise InputError(f"{label} is not a readable sparse matrix: {error}") from error
    database.register("matrix", {"user": users, "item": items, "weight": weights})
    database.table("matrix").write_parquet(str(workspace / "matrix"))
    table = replace(open_parquet(database, label, workspace / "matrix"), is_matrix=True)
    table.notes.append(
        f"Read a matrix with users as rows and items as columns, numbered from {int(is_text)}."
    )
    return table


def _convert_json_mapping(label: str, path: Path, records_path: Path) -> Path:
    """Write a record for each key of a map from ids to lists or objects. Else return `path`."""
    try:
        is_small = path.stat().st_size <= MAX_JSON_OBJECT_BYTES
        mapping = json.loads(path.read_bytes()) if is_small else None
    except json.JSONDecodeError as error:
        # DuckDB tolerates trailing commas, and would read the whole map as one record.
        if error.msg != "Extra data" and _MAPPING_PATTERN.match(error.doc):
            raise InputError(
                f"{label}, line {error.lineno:,}, column {error.colno:,}: invalid JSON "
                f"({error.msg})."
            ) from error
        return path
    except ValueError, RecursionError:
        return path
    if not isinstance(mapping, dict) or not all(
        isinstance(x, list | dict) for x in mapping.values()
    ):
        return path
    with records_path.open("w", encoding="utf-8") as stream:
        for key, value in mapping.items():
            fields = value if isinstance(value, dict) else {"attributes": value}
            print(json.dumps({"id": key} | fields), file=stream)
    return records_path


def _open_json(database: Database, label: str, path: Path) -> InputTable:
    scan = FileScan(
        label,
        "read_json_objects",
        quote_path(path),
        ", format = 'auto', compression = 'none', hive_partitioning = false, "
        f"maximum_object_size = {MAX_JSON_OBJECT_BYTES}",
        ("json",),
        locate_row=lambda row: f"record {row + 1:,}",
        diagnose_error=lambda: _diagnose_json(label, path),
    )
    records, source = InputTable(database, [scan], ()), build_source([scan])
    keys = "unnest(json_keys(v0))"
    # The first records determine the order of the columns.
    head = records.fetch_rows(
        f"SELECT {keys} FROM (FROM {source} LIMIT 100) LIMIT {100 * MAX_COLUMNS}"
    )
    rest = records.fetch_rows(
        f"SELECT DISTINCT {keys} FROM {source} ORDER BY 1 LIMIT {MAX_COLUMNS}"
    )
    names = list(dict.fromkeys(name for (name,) in head + rest))[:MAX_COLUMNS]
    pointers = ("/" + name.replace("~", "~0").replace("/", "~1") for name in names)
    expressions = tuple(f"(json ->> {quote_literal(pointer)})" for pointer in pointers)
    if not names:
        raise InputError(f"{label} has no JSON objects. {_RECORDS_HINT}")
    table = InputTable(database, [replace(scan, expressions=expressions)], names)
    if all(len(values) == 1 for values in table.sample) and any(
        values[0].startswith(("{", "[{", "[[")) for values in table.sample
    ):
        raise InputError(f"{label} is one JSON object that holds a whole table. {_RECORDS_HINT}")
    return table


def _diagnose_json(label: str, path: Path) -> InputError | None:
    """Find the line of a syntax error, which DuckDB does not report."""
    with path.open(encoding="utf-8") as stream:
        read_line = partial(stream.readline, MAX_JSON_OBJECT_BYTES)
        for line_index, line in enumerate(iter(read_line, "")):
            is_document = line.lstrip().startswith("[") or line.strip() == "{"
            text = line + stream.read(MAX_JSON_OBJECT_BYTES) if is_document else line.rstrip()
            if len(text) >= MAX_JSON_OBJECT_BYTES:
                if is_document:
                    return None
                return InputError(
                    f"{label}, line {line_index + 1:,}: the object exceeds the limit of "
                    f"{MAX_JSON_OBJECT_BYTES:,} bytes. {_RECORDS_HINT}"
                )
            try:
                json.loads(text or "{}")
            except json.JSONDecodeError as error:
                return InputError(
                    f"{label}, line {line_index + error.lineno:,}: invalid JSON ({error.msg}). "
                    "Expected one object per line, or an array of objects."
                )
            except ValueError, RecursionError:
                return None
    return None
