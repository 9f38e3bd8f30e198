"""The record that describes a label format. `registry.FORMATS` has one for each format."""

import dataclasses
import enum
from collections.abc import Callable
from pathlib import Path

from ossd_jax.formats.labels.common.directory_writer import DirectoryContent
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.records import Labels, LabelSet


class Feature(enum.Flag):
    """What a `LabelSet` may have besides rectangles and classes, which every format keeps."""

    FRONTS = enum.auto()
    IGNORED_BOXES = enum.auto()
    GSD = enum.auto()
    SCENES = enum.auto()
    SPLITS = enum.auto()
    SCORES = enum.auto()

    def format_names(self) -> str:
        """Returns the names of these features, separated by commas."""
        return ", ".join(str(feature.name).lower().replace("_", " ") for feature in self)


def find_features(dataset: LabelSet) -> Feature:
    """Returns the features that `dataset` uses."""
    labels = Labels.concatenate(dataset.labels)
    is_used = {
        Feature.FRONTS: labels.front_known.any(),
        Feature.IGNORED_BOXES: labels.ignore.any(),
        Feature.GSD: any(entry.gsd for entry in dataset.images),
        Feature.SCENES: any(entry.scene for entry in dataset.images),
        Feature.SPLITS: any(entry.split for entry in dataset.images),
        Feature.SCORES: bool(dataset.scores),
    }
    return Feature(sum(feature.value for feature in Feature if is_used[feature]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelFormat:
    """The reader, the writer and the capabilities of one format.

    Attributes:
        read: Reads the files of a source.
        write_file: Writes a format that is one file.
        serialize_directory: Returns the files of a format that is a directory.
        features: What survives writing and reading back.
        describe_limitations: Returns warnings about one dataset and output path that `features` cannot express.
        get_sidecar_path: Returns the path of a second file that `write_file` writes.
        output_suffixes: The extensions of an output path that select this format.
        fallback_suffixes: The extensions of unrecognized files that go to this reader, which reports their errors.
        per_image_suffix: The extension of the label files, if there is one for each image.
        detected_as: The name that `detect_format` returns, if this format shares another's file layout.
    """

    read: Callable[[LabelSource], LabelSet]
    write_file: Callable[[LabelSet, Path], None] | None = None
    serialize_directory: Callable[[LabelSet, Path], DirectoryContent] | None = None
    features: Feature = Feature(0)  # noqa: RUF009 (enum members are immutable)
    describe_limitations: Callable[[LabelSet, Path], list[str]] | None = None
    get_sidecar_path: Callable[[Path], Path] | None = None
    output_suffixes: tuple[str, ...] = ()
    fallback_suffixes: tuple[str, ...] = ()
    per_image_suffix: str | None = None
    detected_as: str | None = None

    @property
    def is_writable(self) -> bool:
        return bool(self.write_file or self.serialize_directory)

    def list_output_files(self, path: Path) -> list[Path]:
        """Returns the files that `write_file` writes for the output `path`."""
        return [path, self.get_sidecar_path(path)] if self.get_sidecar_path else [path]
