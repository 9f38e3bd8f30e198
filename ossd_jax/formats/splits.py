"""One train/validation split over several sources, such that the two sides share no ground.

Images that overlap on the map, name the same scene, share a tile name stem or are copies form a group, which stays on
one side. Only a group that is nearly an entire source is divided, and the images along the cut are then left out.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats import tile_names
from ossd_jax.formats.footprints import compute_footprint, compute_long_axis_positions, find_overlapping_pairs
from ossd_jax.formats.georeference import read_georeference
from ossd_jax.formats.image_list import is_file
from ossd_jax.records import ImageEntry

if TYPE_CHECKING:
    from jaxtyping import Bool, Int


# More runs make the validation set more varied, but each end of a run may cut a scene.
_VALIDATION_RUN_COUNT = 3
_METHOD_PHRASES = {
    "stated": "split as the labels state",
    "location": "grouped by location",
    "scene": "grouped by scene",
    "stem": "grouped by tile name stem",
    "grid": "grouped by the tile position in their names",
    "run": "grouped into runs of consecutive names (a scene column would be more reliable)",
}


@dataclasses.dataclass(frozen=True)
class SplitItem:
    """What is known about the ground that one image shows."""

    name: str
    scene: str = ""
    footprint: shapely.Polygon | None = None
    content_id: Hashable = None
    """Equal for copies of one image."""
    source: int = 0
    """Each source contributes its own fraction to the validation set."""
    stated_split: str = ""
    """train, validation, test or empty. A source that states no validation images gives up some training ones."""
    is_labelled: bool = True


class Split(NamedTuple):
    """An image is in neither mask if it is in the test split, or shares ground with a held-out image."""

    is_training: Bool[np.ndarray, " items"]
    is_validation: Bool[np.ndarray, " items"]
    description: str


class _Splitter:
    """The working state of `split_items`, as arrays with one element per item."""

    def __init__(self, items: Sequence[SplitItem], fraction: float) -> None:
        self.items = items
        self.fraction = fraction
        self.sources = np.array([item.source for item in items])
        self.stated = np.array([item.stated_split for item in items])
        self.is_labelled = np.array([item.is_labelled for item in items])
        self.is_validation = self.is_labelled & (self.stated == "validation")
        self.is_held_out = np.isin(self.stated, ("validation", "test"))
        has_stated_validation = np.isin(self.sources, self.sources[self.is_validation])
        self.is_candidate = self.is_labelled & ~self.is_held_out & ~has_stated_validation
        self.is_fixed = self.is_labelled & ~self.is_candidate
        self.is_buffer = np.zeros(len(items), bool)
        self.source_sizes = self.count_by_source(np.flatnonzero(self.is_candidate))
        self.quotas = fraction * self.source_sizes
        self.overlaps = find_overlapping_pairs([item.footprint for item in items])
        self.methods = np.array([_choose_method(item) for item in items], object)
        self.keys = np.array([_get_group_key(item) for item in items], object)
        self._drop_stems_in_several_splits()

    def count_by_source(self, indices: Int[np.ndarray, " _"]) -> Int[np.ndarray, " sources"]:
        candidates = indices[self.is_candidate[indices]]
        return np.bincount(self.sources[candidates], minlength=self.sources.max() + 1)

    def _drop_stems_in_several_splits(self) -> None:
        """A stem such as `IMG` on both sides of a stated split does not name a scene."""
        is_stem = self.methods == "stem"
        has_stated_split = np.isin(self.sources, self.sources[self.is_held_out])
        training_stems = set(self.keys[is_stem & has_stated_split & ~self.is_held_out])
        self.keys[is_stem & self.is_fixed & np.array([key in training_stems for key in self.keys])] = None

    def is_dominant(self, members: Int[np.ndarray, " members"]) -> bool:
        """Returns whether `members` are so much of a source that the rest cannot supply half of its quota."""
        counts = self.count_by_source(members)
        return bool(((counts > 1) & (self.source_sizes - counts < self.quotas / 2)).any())

    def get_last_candidates(self, members: Int[np.ndarray, " members"]) -> Bool[np.ndarray, " members"]:
        """Returns a mask of the last `fraction` of the candidates among the ordered `members`."""
        is_candidate = self.is_candidate[members]
        remaining_counts = np.cumsum(is_candidate[::-1])[::-1]
        return is_candidate & (remaining_counts <= math.ceil(self.fraction * is_candidate.sum()))

    def divide_stems(self) -> None:
        """Regroups the images whose stem is unique, or is common to nearly all, since it then tells no scenes apart."""
        run_members: list[int] = []
        stems = [key if method == "stem" else None for key, method in zip(self.keys, self.methods, strict=True)]
        for members in _group_indices(stems):
            if len(members) == 1 or (self.is_dominant(members) and not self._divide_grid(members)):
                run_members += members.tolist()
        scenes = set(self.keys[self.methods != "stem"])
        self._assign_runs([index for index in run_members if self.keys[index] not in scenes])

    def _divide_grid(self, members: Int[np.ndarray, " members"]) -> bool:
        """Holds out the last tiles of a grid, unless `members` are no grid or too small a one."""
        positions = tile_names.parse_grid_positions([self.items[index].name for index in members])
        if positions is None:
            return False
        members = members[sorted(range(len(members)), key=positions.__getitem__)]
        is_selected = self.get_last_candidates(members)
        is_adjacent = tile_names.find_adjacent_tiles(sorted(positions), is_selected)
        if not self._hold_out(members, is_selected, is_adjacent):
            return False
        self.methods[members] = "grid"
        return True

    def _hold_out(
        self,
        members: Int[np.ndarray, " members"],
        is_selected: Bool[np.ndarray, " members"],
        is_adjacent: Bool[np.ndarray, " members"],
    ) -> bool:
        """Divides the group `members`, unless nothing of it would be left for training."""
        if not (self.is_candidate[members] & ~is_adjacent).any():
            return False
        self.is_validation[members[is_selected]] = True
        self.is_buffer[members[is_adjacent & ~is_selected]] = True
        self.quotas = self.quotas - self.fraction * self.count_by_source(members)
        self.is_candidate[members] = False
        self.keys[members] = None
        return True

    def _assign_runs(self, indices: list[int]) -> None:
        """Groups consecutive names, which tiling tools and cameras give to neighbouring images."""
        directories = {(item.source, tile_names.get_directory(item.name)) for item in self.items}
        directory_counts = collections.Counter(source for source, _ in directories)

        def get_sort_key(index: int) -> list[str | int]:
            item = self.items[index]
            directory = tile_names.get_directory(item.name) if directory_counts[item.source] > 1 else ""
            return tile_names.get_natural_sort_key(f"{directory}/{tile_names.get_base_name(item.name)}")

        self.keys[indices] = None
        self.methods[indices] = "run"
        max_counts = np.ceil(self.quotas / _VALIDATION_RUN_COUNT)
        counts = np.zeros_like(max_counts)
        run_key = None
        pending: list[int] = []
        previous_sort_key = None
        for sort_key, index in sorted((get_sort_key(index), index) for index in indices):
            pending.append(index)
            if not self.is_candidate[index]:
                continue
            # Other images join a run only if they lie between two of its candidates.
            is_full = counts[self.sources[index]] >= max_counts[self.sources[index]]
            if run_key is None or (is_full and sort_key != previous_sort_key):
                run_key = f"\0{sort_key}"
                counts[:] = 0
                pending = [index]
            self.keys[pending] = run_key
            counts[self.sources[index]] += 1
            pending = []
            previous_sort_key = sort_key

    def find_groups(self) -> list[Int[np.ndarray, " _"]]:
        """Returns the connected components of the labelled images. An unlabelled one must not join two groups."""
        from scipy.sparse import coo_array, csgraph  # Slow to import, and only a split needs it.

        edges = [self.overlaps[:, self.is_labelled[self.overlaps].all(axis=0)]]
        for keys in (self.keys, [item.content_id for item in self.items]):
            for members in _group_indices(keys):
                labelled = members[self.is_labelled[members]]
                edges.append(np.stack([labelled[:-1], labelled[1:]]))
        rows, columns = np.hstack(edges)
        graph = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(len(self.items),) * 2)
        return _group_indices(csgraph.connected_components(graph, directed=False)[1].tolist())

    def divide_location(self, members: Int[np.ndarray, " members"]) -> None:
        """Holds out one end of the area that the georeferenced `members` cover."""
        positions = compute_long_axis_positions([self.items[index].footprint for index in members])
        members = members[np.argsort(positions, kind="stable")]
        is_selected = self.get_last_candidates(members)
        adjacent = self.overlaps[1, np.isin(self.overlaps[0], members[is_selected])]
        self._hold_out(members, is_selected, np.isin(members, adjacent))

    def _get_priority(self, members: Int[np.ndarray, " members"]) -> tuple[bool, bytes]:
        """Groups that rest on names alone come last. The hash makes the order independent of the input order."""
        name = min(self.keys[index] or self.items[index].name for index in members)
        return not {"location", "scene"} & set(self.methods[members]), hashlib.sha256(name.encode()).digest()

    def select_groups(self, groups: Sequence[Int[np.ndarray, " _"]]) -> None:
        """Moves entire `groups` to validation until each source has its quota."""
        free_groups = sorted((group for group in groups if self.is_candidate[group].all()), key=self._get_priority)
        counts = np.zeros_like(self.source_sizes)
        oversized = []
        for members in free_groups:
            added = self.count_by_source(members)
            if not (counts < self.quotas)[added > 0].any():
                continue
            max_counts = np.minimum(np.ceil(2 * self.quotas), self.source_sizes - 1)
            if (counts + added > max_counts)[added > 0].any():
                oversized.append(members)
                continue
            self.is_validation[members] = True
            counts += added
        for members in sorted(oversized, key=len):
            added = self.count_by_source(members)
            is_needed = (counts < self.quotas / 2)[added > 0].any()
            if is_needed and (counts + added <= self.source_sizes / 2)[added > 0].all():
                self.is_validation[members] = True
                counts += added

    def find_leaking_images(self) -> Bool[np.ndarray, " items"]:
        """Returns a mask of the images that share ground with held-out ones.

        A split that one source states is not overruled, except that a copy of a held-out image is never trained on.
        """
        is_held_out = self.is_validation | self.is_held_out
        is_leaking = self.is_buffer | _find_shared_keys([item.content_id for item in self.items], is_held_out)
        # Once a scene is divided by location, an image of it with no footprint may lie on either side.
        scenes = [item.scene or None for item in self.items]
        is_leaking |= _find_shared_keys(scenes, is_held_out) & (self.methods == "scene") & ~self.is_labelled
        for source in np.unique(self.sources[is_held_out]):
            is_in_source = self.sources == source
            shares_ground = _find_shared_keys(self.keys.tolist(), is_held_out & is_in_source)
            shares_ground[self.overlaps[1, (is_held_out & is_in_source)[self.overlaps[0]]]] = True
            is_stated = is_in_source & self.is_labelled & self.is_held_out[is_in_source].any()
            is_leaking |= shares_ground & ~is_stated
        return is_leaking & ~is_held_out

    def describe_split(self, leaking_count: int) -> str:
        method_counts = collections.Counter(np.where(self.is_fixed, "stated", self.methods)[self.is_labelled])
        parts = [f"{count:,} {_METHOD_PHRASES[method]}" for method, count in method_counts.most_common()]
        text = f"Validation split: {self.is_validation.sum():,} of {self.is_labelled.sum():,} labelled images"
        text += f"; {', '.join(parts)}."
        if leaking_count:
            text += f" Left out of training, since they share ground with held-out images: {leaking_count:,}."
        if self.fraction and not self.is_validation.any():
            text += " No group can be held out: validation needs images of at least two scenes or locations."
        return text


def _choose_method(item: SplitItem) -> str:
    if item.footprint is not None:
        return "location"
    return "scene" if item.scene else "stem"


def _get_group_key(item: SplitItem) -> str | None:
    """Scenes and stems share one namespace, since one source may state the scene that another has in its names."""
    return tile_names.get_tile_stem(item.name) if _choose_method(item) == "stem" else item.scene or None


def _group_indices(keys: Sequence[Hashable] | np.ndarray) -> list[Int[np.ndarray, " _"]]:
    """Returns the indices of each distinct value of `keys` other than None."""
    groups = collections.defaultdict(list)
    for index, key in enumerate(keys):
        if key is not None:
            groups[key].append(index)
    return [np.array(indices) for indices in groups.values()]


def _find_shared_keys(keys: Sequence[Hashable], is_selected: Bool[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Returns a mask of the `keys` that equal a selected one. None equals nothing."""
    selected_keys = set(itertools.compress(keys, is_selected)) - {None}
    return np.array([key in selected_keys for key in keys])


def split_items(items: Sequence[SplitItem], *, validation_fraction: float) -> Split:
    """Assigns about `validation_fraction` of each source's labelled `items` to validation, unless it states some.

    Unlabelled items never validate. The result depends on the items alone, with no random seed.
    """
    if not 0 <= validation_fraction < 1:
        raise InputError(f"the validation fraction must be at least 0 and below 1, got {validation_fraction:g}")
    if not items:
        return Split(np.zeros(0, bool), np.zeros(0, bool), "Validation split: no images.")
    splitter = _Splitter(items, validation_fraction)
    splitter.divide_stems()
    groups = splitter.find_groups()
    for members in groups:
        if splitter.is_dominant(members) and (splitter.methods[members] == "location").all():
            splitter.divide_location(members)
    splitter.select_groups(groups)
    is_leaking = splitter.find_leaking_images()
    is_training = ~splitter.is_validation & ~is_leaking & ~splitter.is_held_out
    return Split(is_training, splitter.is_validation, splitter.describe_split(int(is_leaking.sum())))


def split_images(images: Sequence[ImageEntry], *, validation_fraction: float) -> Split:
    """Applies `split_items` to the `images` of one source, reading the georeference of those that exist."""
    items = []
    for entry in images:
        georeference = read_georeference(entry.path) if is_file(entry.path) else None
        item = SplitItem(
            entry.name,
            scene=entry.scene,
            footprint=compute_footprint(georeference) if georeference else None,
            stated_split=entry.split,
            is_labelled=entry.has_label_file,
        )
        items.append(item)
    return split_items(items, validation_fraction=validation_fraction)
