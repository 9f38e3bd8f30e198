"""JSON files, checked against a schema as they are parsed."""

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.formats.text.csv_tables import MAX_NUMBER
from ossd_jax.formats.text.text_files import read_text

Number = Annotated[float, msgspec.Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Size = Annotated[float, msgspec.Meta(ge=0, le=MAX_NUMBER)]


def read_json(path: Path, schema: Any) -> Any:
    """Reads `path` as the msgspec type `schema`.

    An error gives the line of invalid syntax, or the path of an invalid value, as in `$.annotations[3].bbox`.
    """
    data = read_text(path).encode()
    try:
        return msgspec.json.decode(data, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}") from None
    except msgspec.DecodeError as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        line = data.count(b"\n", 0, int(offset[1]) if offset else len(data.rstrip())) + 1
        raise InputError(f"{path}, line {line}: {error}") from None
    except (RecursionError, UnicodeDecodeError):
        raise InputError(f"{path}: the JSON is nested too deeply or has invalid Unicode") from None


def write_json(path: Path, content: object) -> None:
    """Writes `content` to `path` atomically, as compact JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode(content) + b"\n")
