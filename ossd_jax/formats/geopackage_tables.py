"""A GeoPackage's layers as SQLite tables: listing, checksums and deletion, none of which pyogrio offers."""

import contextlib
import hashlib
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ossd_jax.errors import InputError

_CHECKSUM_BATCH_SIZE = 1000
# Field aliases and layer metadata, which users edit in a GIS and which are deleted with the layer.
_ANNOTATION_QUERIES = {
    "gpkg_data_columns": "SELECT * FROM gpkg_data_columns WHERE table_name = :layer",
    "gpkg_metadata_reference": (
        "SELECT column_name, row_id_value, metadata FROM gpkg_metadata_reference "
        "LEFT JOIN gpkg_metadata ON id = md_file_id WHERE table_name = :layer"
    ),
}
_CATALOG_TABLES = (
    *_ANNOTATION_QUERIES,
    "gpkg_extensions",
    "gpkg_ogr_contents",
    "gpkg_geometry_columns",
    "gpkg_contents",
)


def split_layer(path: Path) -> tuple[Path, str | None]:
    """Splits `city.gpkg:parks` into the file and the layer name, which is None for any other `path`."""
    match = re.fullmatch(r"(.*?\.gpkg):(.*)", path.name, re.IGNORECASE | re.DOTALL)
    return (path.with_name(match[1]), match[2]) if match else (path, None)


def join_layer(path: Path, layer: str) -> Path:
    """Returns the inverse of `split_layer`."""
    return path.with_name(f"{path.name}:{layer}")


def quote_identifier(name: str) -> str:
    """Returns `name` as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


@contextlib.contextmanager
def open_read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens the GeoPackage at `path` without creating lock or log files. SQLite's errors become InputError."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as database:
            database.text_factory = lambda data: data.decode(errors="surrogateescape")
            yield database
    except sqlite3.Error as error:
        raise InputError(f"{path}: cannot be read as a GeoPackage ({error})") from None


def _checkpoint_abandoned_log(path: Path) -> None:
    """Merges and deletes the write-ahead log of `path` if no program has it open. A GIS may exit without doing so."""
    with path.open("rb") as file:
        uses_log = file.read(20)[18:] == b"\x02\x02"
    if uses_log:
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path, timeout=0)) as database:
            # SQLite does it on closing, if this is the only connection.
            database.execute("SELECT count(*) FROM sqlite_master").fetchone()


def check_not_open(path: Path) -> None:
    """Raises InputError if another program has the GeoPackage at `path` open, and may hold uncommitted edits."""
    if not path.exists():
        return
    write_ahead_log, rollback_journal = (Path(f"{path.resolve()}-{suffix}") for suffix in ("wal", "journal"))
    if write_ahead_log.exists():
        _checkpoint_abandoned_log(path)
    if write_ahead_log.exists() or rollback_journal.exists():
        raise InputError(f"{path}: open in another program, such as QGIS; close it there, or choose another name")


def _has_table(database: sqlite3.Connection, name: str) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = ? COLLATE NOCASE", [name]).fetchone())


def is_geopackage(path: Path) -> bool:
    """Returns whether `path` is an SQLite database with a GeoPackage catalog."""
    try:
        with open_read_only(path) as database:
            return _has_table(database, "gpkg_contents")
    except InputError:
        return False


def compute_layer_checksum(path: Path, layer: str) -> str | None:
    """Returns the SHA-256 of the fields, rows and metadata of `layer`, or None if `path` has no such layer.

    Opening the file in a GIS, vacuuming it, saving a style and editing other layers all leave it unchanged.
    """
    with open_read_only(path) as database:
        if not _has_table(database, layer):
            return None
        queries = [
            "SELECT name, type FROM pragma_table_info(:layer)",
            "SELECT identifier, description, srs_id FROM gpkg_contents WHERE table_name = :layer",
            f"SELECT * FROM {quote_identifier(layer)} ORDER BY 1",
        ]
        queries += [query for table, query in _ANNOTATION_QUERIES.items() if _has_table(database, table)]
        checksum = hashlib.sha256()
        database.text_factory = bytes
        for query in queries:
            cursor = database.execute(query, {"layer": layer})
            while rows := cursor.fetchmany(_CHECKSUM_BATCH_SIZE):
                checksum.update(msgspec.msgpack.encode(rows))
        return checksum.hexdigest()


def delete_layer(path: Path, layer: str) -> None:
    """Deletes `layer` with its spatial index and catalog rows, in one transaction."""
    try:
        with contextlib.closing(sqlite3.connect(path, autocommit=False)) as database, database:
            query = "SELECT column_name FROM gpkg_geometry_columns WHERE table_name = ? COLLATE NOCASE"
            spatial_indexes = [f"rtree_{layer}_{column}" for (column,) in database.execute(query, [layer])]
            for table in (layer, *spatial_indexes):
                database.execute(f"DROP TABLE IF EXISTS {quote_identifier(table)}")
            for table in _CATALOG_TABLES:
                if _has_table(database, table):
                    database.execute(f"DELETE FROM {table} WHERE table_name = ? COLLATE NOCASE", [layer])
    except sqlite3.Error as error:
        raise InputError(f"{path}: cannot delete the layer {layer} ({error})") from None
