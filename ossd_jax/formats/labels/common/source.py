"""The label files to read, and the search for their images."""

import dataclasses
import functools
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import IMAGE_SUFFIXES, list_images, parse_split_name
from ossd_jax.records import ImageEntry, LabelSet

_LABEL_DIRECTORY_PATTERN = re.compile(r"labels?|labeltxt.*|annotations?|anns?|xmls?", re.IGNORECASE)
_IMAGE_DIRECTORY_NAMES = ("images", "jpegimages", "image", "imgs", "img")
_UPLOAD_PREFIX = re.compile(r"(?!(?:19|20)\d{6})[0-9a-f]{8}(?:-|__)")
"""The prefix of an uploaded file's name in all of Label Studio's export formats. A date is not such a prefix."""


def _sanitize_file_name(name: str) -> str:
    """Returns `name` in lower case as Label Studio stores it: with underscores for spaces, and no other punctuation."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", name).strip().replace(" ", "_")).lower()


@dataclasses.dataclass(frozen=True)
class _DirectoryListing:
    """The images and subdirectories of one directory, by lower-case name. Images are also indexed by stem."""

    images: dict[str, list[str]]
    subdirectories: dict[str, str]

    @functools.cached_property
    def images_by_sanitized_name(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for key, names in self.images.items():
            index.setdefault(_sanitize_file_name(key), []).extend(names)
        return index


def _list_directory(directory: Path) -> _DirectoryListing:
    listing = _DirectoryListing({}, {})
    try:
        names = sorted(entry.name for entry in directory.iterdir())
    except (OSError, ValueError):
        return listing
    for name in names:
        stem, dot, suffix = name.lower().rpartition(".")
        if dot + suffix in IMAGE_SUFFIXES:
            listing.images.setdefault(name.lower(), []).append(name)
            listing.images.setdefault(stem, []).append(name)
        else:
            listing.subdirectories[name.lower()] = name
    return listing


class LabelSource:
    """`files` are the label files at or under `path`. `images` is a directory to search instead of the default ones.

    `reference` has the images and classes that a detector's result file refers to by id.
    """

    def __init__(
        self, path: Path, files: Sequence[Path] = (), *, images: Path | None = None, reference: LabelSet | None = None
    ) -> None:
        self.reference = reference
        self.path = path
        self.files = files
        self.images = images
        self.is_directory = path.is_dir()
        self.root = path if self.is_directory else path.parent
        self._listings: dict[Path, _DirectoryListing] = {}
        self._image_directories: dict[tuple[Path, str], list[Path]] = {}
        self._name_prefixes: dict[Path, str] = {}

    def _get_listing(self, directory: Path) -> _DirectoryListing:
        if directory not in self._listings:
            self._listings[directory] = _list_directory(directory)
        return self._listings[directory]

    def _find_subdirectories(self, directory: Path, names: Iterable[str]) -> list[Path]:
        directories = self._get_listing(directory).subdirectories
        return [directory / directories[name.lower()] for name in names if name.lower() in directories]

    def list_image_directories(self, directory: Path, subset: str = "") -> list[Path]:
        """Returns the directories that may have the images of the labels in `directory`, in search order.

        A subdirectory named `subset` precedes its parent.
        """
        if (directory, subset) not in self._image_directories:
            base_directories = [self.images] if self.images else self._list_default_directories(directory)
            subdirectory_names = [subset, directory.name, directory.parent.name] if self.images else [subset]
            self._image_directories[directory, subset] = [
                candidate
                for base in base_directories
                for candidate in (*self._find_subdirectories(base, subdirectory_names), base)
            ]
        return self._image_directories[directory, subset]

    def _list_default_directories(self, directory: Path) -> list[Path]:
        candidates = [directory, *self._find_subdirectories(directory, _IMAGE_DIRECTORY_NAMES)]
        absolute_path = Path(os.path.normpath(directory.absolute()))
        for depth, ancestor in enumerate([absolute_path, *absolute_path.parents]):
            if _LABEL_DIRECTORY_PATTERN.fullmatch(ancestor.name):
                dataset_root = Path(os.path.normpath(directory.joinpath(*[".."] * (depth + 1))))
                candidates += [
                    image_directory / absolute_path.relative_to(ancestor)
                    for image_directory in self._find_subdirectories(dataset_root, _IMAGE_DIRECTORY_NAMES)
                ]
                return candidates if depth else [*candidates, dataset_root]
        return candidates

    def find_image(self, file: Path, name: str, directories: Sequence[Path], *, sanitized: bool = False) -> Path | None:
        """Returns the image in `directories` that the label file `file` calls `name`, or None.

        `name` may lack its extension, be in another case, or be a path from another computer, whose tail is used.
        With `sanitized`, file names are compared as Label Studio stores them.
        """
        *parents, file_name = PurePosixPath(name.replace("\\", "/")).parts or [""]
        for start in range(len(parents) + 1):
            for directory in directories:
                directory = directory.joinpath(*parents[start:]) if start < len(parents) else directory
                listing = self._get_listing(directory)
                matches = listing.images.get(file_name.lower(), [])
                if sanitized and not matches:
                    matches = listing.images_by_sanitized_name.get(_sanitize_file_name(file_name), [])
                if len(matches) > 1:
                    matches = [match for match in matches if file_name in (match, match.rpartition(".")[0])] or matches
                if len(matches) > 1:
                    raise InputError(
                        f"{file}: its image could be {matches[0]} or {matches[1]} in {directory}; remove or rename one"
                    )
                if matches:
                    return directory / matches[0]
        return None

    def create_entry(self, image: Path, *, split: str = "") -> ImageEntry:
        """Returns the entry of `image` in `split`, named by its path relative to `root`."""
        directory = image.parent
        if directory not in self._name_prefixes:
            self._name_prefixes[directory] = (
                Path(os.path.relpath(directory, self.root)).as_posix().removesuffix("/.") + "/"
            )
        return ImageEntry((self._name_prefixes[directory] + image.name).removeprefix("./"), image, split=split)

    def find_entry(self, file: Path, *names: str, subset: str = "", directories: Sequence[Path] = ()) -> ImageEntry:
        """Returns the entry of the image that a label file refers to.

        Args:
            file: The label file.
            *names: The image names to try, in order. If no image is found, the last name gives the entry's path.
            subset: The name of a subdirectory of images, which may also name a split.
            directories: Directories to search before the default ones.
        """
        default_directory = directories[0] if directories else file.parent / subset
        directories = [*directories, *self.list_image_directories(file.parent, subset)]
        split = parse_split_name(subset) or self.get_split(file)
        for name in names:
            if image := self.find_image(file, name, directories):
                return self.create_entry(image, split=split)
        for name in names:
            file_name = PurePosixPath(name).name
            if _UPLOAD_PREFIX.match(file_name):
                original_name = urllib.parse.unquote(_UPLOAD_PREFIX.sub("", file_name, count=1))
                if image := self.find_image(file, original_name, directories, sanitized=True):
                    return self.create_entry(image, split=split)
        name = names[-1].replace("\\", "/").replace("\0", "")
        return self.create_entry(default_directory / name.lstrip("/"), split=split)

    def get_split(self, file: Path) -> str:
        """Returns the split that a directory between `root` and `file` names, such as train or val, or else ""."""
        directory_names = file.parts[len(self.root.parts) : -1]
        return next(filter(None, map(parse_split_name, reversed(directory_names))), "")

    def find_unlabelled_images(self, entries: Sequence[ImageEntry]) -> list[ImageEntry]:
        """Returns the other images in the directories of `entries`, for formats with one label file per image."""
        if not self.is_directory:
            return []
        labelled_paths = {entry.path for entry in entries}
        splits = {entry.path.parent: entry.split for entry in entries}
        return [
            self.create_entry(image, split=split)
            for directory, split in splits.items()
            if self._get_listing(directory).images
            for image in list_images(directory, recursive=False)
            if image not in labelled_paths
        ]
