"""Listing of input images: a file, a directory, or a CSV list with columns image, gsd, scene and split."""

import math
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from ossd_jax.errors import InputError
from ossd_jax.formats.sources.credentials import redact_message
from ossd_jax.formats.sources.paths import VirtualPath, get_source_key, is_virtual_location, parse_source
from ossd_jax.formats.text.csv_tables import read_table
from ossd_jax.records import ImageEntry

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".jp2", ".vrt"})
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".wmv"}
)
_HIDDEN_PREFIXES = (".", "__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN")

ErrorHandler = Callable[[InputError], None]

_SPLIT_NAME_PATTERN = re.compile(
    r"(?P<train>train(ing)?)\d*|(?P<validation>val(id|idation)?)\d*|(?P<test>test(ing)?)\d*"
)


def parse_split_name(name: str) -> str:
    """Returns train, validation or test for a `name` such as Val or train2017, and "" for any other."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name.lower())
    return (match.lastgroup or "") if match else ""


def resolve_listed_path(table: Path, name: str) -> Path:
    """Returns the path that `name` denotes in the file `table`: relative to it, with either separator.

    `name` may also be a URL or a `/vsi` path.
    """
    if is_virtual_location(name) or "://" in name:
        return parse_source(name)
    return table.parent / name.replace("\\", "/")


def is_file(path: Path) -> bool:
    """Returns whether `path` is a file. Unlike `Path.is_file`, it accepts a name that is too long."""
    return os.path.isfile(path)  # noqa: PTH113


def get_relative_name(file: Path, entry: ImageEntry) -> str:
    """Returns the path of `entry` relative to the directory of `file`, or its name if the image does not exist."""
    if not is_file(entry.path):
        return entry.name
    try:
        return Path(os.path.relpath(entry.path.parent.resolve() / entry.path.name, file.parent.resolve())).as_posix()
    except ValueError:  # On another Windows drive.
        return str(entry.path.resolve())


def read_image_list(path: Path) -> list[ImageEntry]:
    """Reads the CSV image list `path`. An image that is listed twice is returned once."""
    if isinstance(path, VirtualPath):
        raise InputError(f"{path}: an image list must be a local file, though its rows may be URLs")
    try:
        return _parse_image_list(path)
    except InputError as error:  # The message may quote a cell.
        raise type(error)(redact_message(str(error))) from None


def _parse_image_list(path: Path) -> list[ImageEntry]:
    table = read_table(path, ["image"])
    entries: dict[object, ImageEntry] = {}
    names = table.get_strings("image")
    gsds = table.parse_numbers("gsd", default=math.nan).tolist()
    scenes = table.get_strings("scene", default="")
    splits = table.get_strings("split", default="")
    for row, (name, gsd, scene, split) in enumerate(zip(names, gsds, scenes, splits, strict=True)):
        if split and not parse_split_name(split):
            raise table.create_error(row, f"split is {split[:40]!r}, not train, validation or test")
        if gsd <= 0:
            raise table.create_error(row, f"gsd is {gsd:g}; it must be positive, in metres per pixel")
        image_path = resolve_listed_path(path, name)
        is_virtual = isinstance(image_path, VirtualPath)
        entry = ImageEntry(
            str(image_path) if is_virtual else name,
            image_path,
            gsd=None if math.isnan(gsd) else gsd,
            scene=scene,
            split=parse_split_name(split),
        )
        first_entry = entries.setdefault(get_source_key(image_path) if is_virtual else image_path, entry)
        if (first_entry.gsd, first_entry.split) != (entry.gsd, entry.split):
            raise table.create_error(row, f"{entry.name} is listed twice, with a different gsd or split")
    return list(entries.values())


def _raise_error(error: InputError) -> None:
    raise error


def list_files(
    root: Path, suffixes: Collection[str], *, recursive: bool = True, on_error: ErrorHandler = _raise_error
) -> list[Path]:
    """Returns the files in `root`, sorted, except hidden ones. A linked directory is followed once.

    Args:
        root: The directory to list. One that does not exist has no files.
        suffixes: The lower-case extensions to keep, with their dots.
        recursive: Whether to list subdirectories too.
        on_error: Receives the error of each directory that cannot be read. By default it is raised.
    """

    def report_error(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            on_error(InputError(f"{error.filename}: cannot read the directory: {error.strerror}"))

    paths, visited = [], set()
    for parent, subdirectories, names in os.walk(root, onerror=report_error, followlinks=True):
        directory = Path(parent)
        if directory.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        subdirectories[:] = sorted(
            name for name in subdirectories if recursive and not name.startswith(_HIDDEN_PREFIXES)
        )
        paths += [directory / name for name in names if name[0] != "." and name[name.rfind(".") :].lower() in suffixes]
    return sorted(paths, key=lambda path: path.parts)


def list_images(root: Path, *, recursive: bool = True, on_error: ErrorHandler = _raise_error) -> list[Path]:
    """Returns the images among `list_files(root)`, except links to images that are in `root` anyway."""
    paths = list_files(root, IMAGE_SUFFIXES, recursive=recursive, on_error=on_error)
    links = {path for path in paths if path.is_symlink()}
    originals = {path.resolve() for path in paths if path not in links} if links else set()
    return [path for path in paths if path not in links or path.resolve() not in originals]


def find_images(source: Path, *, on_error: ErrorHandler = _raise_error) -> list[ImageEntry]:
    """Returns the images of `source`: a file, a CSV list, or a directory, whose images.csv may supply gsds.

    `on_error` receives the error of each subdirectory that cannot be read. By default it is raised.
    """
    is_directory = not isinstance(source, VirtualPath) and source.is_dir()
    if is_directory:
        if not os.access(source, os.R_OK | os.X_OK):
            raise InputError(f"{source}: cannot read the directory: Permission denied")
        list_path = source / "images.csv"
        listed_gsds = {entry.path: entry.gsd for entry in read_image_list(list_path)} if list_path.is_file() else {}
        entries = [
            ImageEntry(str(path), path, listed_gsds.get(path)) for path in list_images(source, on_error=on_error)
        ]
    elif source.suffix.lower() in (".csv", ".tsv"):
        entries = read_image_list(source)
    elif source.suffix.lower() in VIDEO_SUFFIXES:
        raise InputError(f"{source}: is a video; use `ossd track`")
    else:
        entries = [ImageEntry(str(source), source)]
    if not entries and is_directory and list_files(source, VIDEO_SUFFIXES, on_error=lambda _: None):
        raise InputError(f"{source}: has videos but no images; use `ossd track` on each video")
    if not entries:
        raise InputError(f"{source}: no images in it")
    return entries
