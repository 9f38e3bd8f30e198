"""Vehicle layers as a GIS writes them. A box here is (metres east, metres north, bearing, length, width)."""

import numpy as np
import pyogrio
import rasterio.warp
import shapely


def create_parking_bays(*, row_count, bay_count, seed=None):
    """Returns a car in every bay of rows that run east. With no `seed`, the cars are identical and exactly centred."""
    east, north = np.meshgrid(2.5 * np.arange(bay_count), 8.0 * np.arange(row_count))
    boxes = np.column_stack([east.ravel(), north.ravel(), np.tile([0, 4.5, 1.8], (east.size, 1))])
    if seed is not None:
        boxes += np.random.default_rng(seed).normal(0, [0.15, 0.3, 2, 0.3, 0.08], boxes.shape)
    return boxes


def convert_to_ground_boxes(boxes, origin=(11.5, 48.1)):
    """Returns `boxes` with their centres in longitude and latitude, by PROJ's projection around `origin`."""
    local = f"+proj=aeqd +lon_0={origin[0]} +lat_0={origin[1]} +datum=WGS84"
    lonlat = np.transpose(rasterio.warp.transform(local, "EPSG:4326", boxes[:, 0].tolist(), boxes[:, 1].tolist()))
    return np.column_stack([lonlat.reshape(-1, 2), boxes[:, 2:]])


def read_layer(path, layer=None):
    """Returns the geometries, the columns and the CRS of a layer, as GDAL reads them."""
    metadata, _, geometry, values = pyogrio.raw.read(path, layer=layer)
    columns = {name: column.tolist() for name, column in zip(metadata["fields"], values, strict=True)}
    return list(shapely.from_wkb(geometry)), columns, metadata["crs"]


def write_layer(path, shapes, columns, crs, *, layer="vehicles", **options):
    """Writes `shapes` and `columns` in `crs`. A column shorter than `shapes` is padded with nulls."""
    padded = [[*values, *[None] * (len(shapes) - len(values))] for values in columns.values()]
    arrays = [np.array(values, object if any(isinstance(v, str) for v in values) else float) for values in padded]
    geometry = shapely.to_wkb(np.array(shapes, object))
    options = {"geometry_type": "Unknown", **options}
    pyogrio.raw.write(path, geometry, arrays, list(columns), layer=layer, crs=crs, **options)
    return path
