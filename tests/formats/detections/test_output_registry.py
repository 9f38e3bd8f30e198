import importlib
from pathlib import Path

import pytest

from ossd_jax.formats.detections import registry
from ossd_jax.formats.detections.registry import FORMATS, OutputFormat, ZoneStorage, list_targets


@pytest.mark.parametrize("suffix", FORMATS)
def test_registry_names_modules_that_define_write_results(suffix):
    module = importlib.import_module(f"{registry.__package__}.{FORMATS[suffix].module}")
    assert callable(module.write_results)


@pytest.mark.parametrize(
    ("name", "vehicle_names", "zone_names"),
    [
        ("a.geojson", ["a.geojson"], ["a.zones.geojson"]),
        ("a.GPKG", ["a.GPKG:vehicles"], ["a.GPKG:vehicle_counts"]),
        ("a.html", ["a.html"], []),
        ("a.main", ["a.main", "a.index"], ["a.zones.main", "a.zones.index"]),
    ],
)
def test_list_targets_follows_the_format_record(monkeypatch, name, vehicle_names, zone_names):
    multi_file_format = OutputFormat(
        module="unused", needs_georeference=True, zone_storage=ZoneStorage.SIDECAR, companion_suffixes=(".index",)
    )
    monkeypatch.setitem(FORMATS, ".main", multi_file_format)
    vehicle_targets = list(map(Path, vehicle_names))
    zone_targets = list(map(Path, zone_names))
    assert list_targets(Path(name), has_zones=True) == (vehicle_targets + zone_targets, [])
    assert list_targets(Path(name), has_zones=False) == (vehicle_targets, zone_targets)
