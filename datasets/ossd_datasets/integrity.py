"""Checks that the files of a prepared dataset are complete and uncorrupted."""

import filecmp
import json
import tempfile
from pathlib import Path

import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader


def are_json_files_intact(directory: Path) -> bool:
    """Returns whether every JSON file in `directory` parses, which a truncated or partly zeroed one does not."""
    try:
        for path in directory.glob("*.json"):
            json.loads(path.read_bytes())
    except ValueError:
        return False
    return True


def are_class_names_intact(info: tfds.core.DatasetInfo, directory: Path) -> bool:
    """Returns whether the class name files in `directory` equal those that the features of `info` would write."""
    with tempfile.TemporaryDirectory() as expected_directory:
        info.features.save_metadata(expected_directory, feature_name=None)
        names = [path.name for path in Path(expected_directory).iterdir()]
        return filecmp.cmpfiles(expected_directory, directory, names, shallow=False)[0] == names


def _is_shard_intact(path: Path, record_count: int) -> bool:
    """ArrayRecord stores a hash with each chunk, which reading the chunk verifies."""
    reader = ArrayRecordReader(str(path), "readahead_buffer_size:0")
    try:
        if not reader.ok() or reader.num_records() != record_count:
            return False
        for index in range(record_count):
            reader.read([index])
        reader.close()
    except RuntimeError:
        return False
    return True


def are_shards_intact(info: tfds.core.DatasetInfo) -> bool:
    """Returns whether every record that `info` lists can be read. Only ArrayRecord files are checked."""
    if info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        return True
    return all(
        _is_shard_intact(Path(path), record_count)
        for split in info.splits.values()
        for path, record_count in zip(split.filepaths, split.shard_lengths, strict=True)
    )
