"""Writing of formats that are a directory of files. Unrelated files in the directory are preserved."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ossd_jax.errors import InputError
from ossd_jax.files import copy_permissions
from ossd_jax.formats.manifest import DIRECTORY_PRODUCER
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.records import ImageEntry


class DirectoryContent(NamedTuple):
    """The files of a format that is a directory."""

    directory: Path
    files: Mapping[str, str | Path]
    """Maps relative paths to text, or to an image to link to."""


def create_unique_stems(images: Sequence[ImageEntry]) -> list[str]:
    """Returns a distinct file stem for each of `images`, ignoring case. Duplicates get their directory as a prefix."""
    stem_counts = Counter(entry.path.stem.lower() for entry in images)
    stems: list[str] = []
    used_stems = set()
    for entry in images:
        stem = entry.path.stem.lstrip(".") or "image"
        stem = stem if stem_counts[stem.lower()] <= 1 else f"{entry.path.absolute().parent.name.lstrip('.')}_{stem}"
        while stem.lower() in used_stems:
            stem = f"{stem}_{len(stems)}"
        used_stems.add(stem.lower())
        stems.append(stem)
    return stems


def _stage_file(content: str | Path, staged_path: Path, target_path: Path) -> None:
    staged_path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        staged_path.write_text(content, encoding="utf-8", errors="replace", newline="")
        return
    try:
        staged_path.symlink_to(os.path.relpath(content.resolve(), target_path.parent.resolve()))
    except (OSError, ValueError):  # Windows and some file systems do not support symbolic links.
        shutil.copyfile(content, staged_path)


def _install_file(staged_path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_file() and not target.is_symlink() and not staged_path.is_symlink():
        copy_permissions(target, staged_path)
    staged_path.replace(target)


def _plan_directory(
    directory: Path, files: Mapping[str, str | Path], policy: OutputPolicy | None
) -> tuple[OutputPolicy, list[Path], list[Path]]:
    """Returns the policy for `directory`, the paths to write and the stale paths. Raises InputError on a conflict."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory}: is a file, but this format is a directory of files")
    contents = {directory / name: content for name, content in files.items()}
    images = {path: content for path, content in contents.items() if isinstance(content, Path)}
    existing_images = {path for path, image in images.items() if path.exists() and path.samefile(image)}
    directory_policy = OutputPolicy(
        DIRECTORY_PRODUCER,
        inputs=[*images.values(), *(policy.inputs if policy else [])],
        overwrite=bool(policy and policy.overwrite),
        root=directory,
    )
    targets = sorted(contents.keys() - existing_images)
    stale_paths = [path for path in directory_policy.list_unmodified() if path not in contents]
    directory_policy.check(targets, stale=stale_paths)
    return directory_policy, targets, stale_paths


def check_directory(directory: Path, files: Mapping[str, str | Path], policy: OutputPolicy | None = None) -> None:
    """Raises InputError if `write_directory` would reject the same arguments. Changes no file."""
    _plan_directory(directory, files, policy)


def write_directory(
    directory: Path,
    files: Mapping[str, str | Path],
    policy: OutputPolicy | None = None,
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes `files` into `directory`, and deletes the unmodified files that only an earlier write had.

    Args:
        directory: The output directory. Nothing in it changes until all files are staged.
        files: Maps relative paths to text, or to an image to link to.
        policy: Supplies `overwrite` and the inputs to protect.
        metadata: Stored with each file; see `OutputPolicy.protect`.
    """
    directory_policy, targets, stale_paths = _plan_directory(directory, files, policy)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as staging_directory:
        names = {target: target.relative_to(directory).as_posix() for target in targets}
        for target, name in names.items():
            _stage_file(files[name], Path(staging_directory, name), target)
        with directory_policy.protect(targets, stale=stale_paths, metadata=metadata):
            for target, name in names.items():
                _install_file(Path(staging_directory, name), target)
