"""GeoParquet output, in the first raster's CRS."""

import io
import json
from pathlib import Path

import geopandas
import pyarrow.parquet

from ossd_jax.files import write_atomically
from ossd_jax.formats.detections.dataframes import create_vehicle_geodataframe, create_zone_geodataframe
from ossd_jax.formats.detections.qgis import write_style_sidecars
from ossd_jax.formats.detections.registry import get_zones_path
from ossd_jax.formats.detections.results import DetectionResults
from ossd_jax.formats.detections.run_metadata import encode_run_metadata, write_metadata_sidecar
from ossd_jax.formats.detections.vehicle_table import get_layer_crs
from ossd_jax.formats.run_document import METADATA_KEY, PARQUET_METADATA_KEY


def _write_frame(path: Path, frame: geopandas.GeoDataFrame, *, layer_metadata: dict[str, str]) -> None:
    # GeoPandas takes no further file metadata, so its output is written again.
    buffer = io.BytesIO()
    frame.to_parquet(buffer, index=False, compression=None)
    table = pyarrow.parquet.ParquetFile(buffer).read()
    metadata = {**table.schema.metadata, PARQUET_METADATA_KEY: json.dumps({"": layer_metadata})}
    # GDAL 3.12 ignores the CRS of a column that is also marked as a GeoArrow extension type.
    schema = pyarrow.schema([field.remove_metadata() for field in table.schema], metadata)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        pyarrow.parquet.write_table(pyarrow.Table.from_arrays(table.columns, schema=schema), file)


def write_results(path: Path, results: DetectionResults) -> None:
    """Writes the vehicles of `results` to `path`, with sidecars for the metadata, the styles and any zone counts."""
    layer_metadata = {METADATA_KEY: encode_run_metadata(results, path)}
    _write_frame(path, create_vehicle_geodataframe(results), layer_metadata=layer_metadata)
    write_metadata_sidecar(path, results)
    if results.zones is not None:
        zones = create_zone_geodataframe(results.zones, get_layer_crs(results))
        _write_frame(get_zones_path(path), zones, layer_metadata={})
    write_style_sidecars(path, results)
