// The Leaflet map, and canvas tile layers that draw in map coordinates.

import { createElement, getElement } from "dom";
import { data } from "payload";

const TILE_SIZE = 512;
const MAX_PIXEL_RATIO = 2;
const ZOOM_RANGE = { minZoom: -20, maxZoom: data.origin ? 7 : 4 };

export const map = L.map("map", {
  crs: { ...L.CRS.Simple, transformation: new L.Transformation(1, 0, 1, 0) },
  ...ZOOM_RANGE,
  zoomSnap: 0.25,
  attributionControl: false,
  fadeAnimation: false,
  trackResize: false,
});

export const toLatLng = ([x, y]) => [y, x];

/** Returns the CSS pixels per map unit. */
export const getScale = () => 2 ** map.getZoom();

/** Returns the visible [left, top, right, bottom]. */
export function getViewBounds() {
  const bounds = map.getBounds();
  return [bounds.getWest(), bounds.getSouth(), bounds.getEast(), bounds.getNorth()];
}

/** Fits [`left`, `top`, `right`, `bottom`] into the view. */
export function showBounds([left, top, right, bottom], padding = 0) {
  const corners = [toLatLng([left, top]), toLatLng([right, bottom])];
  map.fitBounds(corners, { padding: [padding, padding], animate: false });
}

/** Adds the closed polygon `points` to `path`, in the CSS pixels of `tile`. */
export function traceRing(path, points, { bounds: [left, top], scale }) {
  // Canvas transforms have single precision, which is too coarse far from the origin. `closePath` is avoided because
  // its time grows with the size of the path in Chromium.
  path.moveTo((points.at(-1)[0] - left) * scale, (points.at(-1)[1] - top) * scale);
  for (const [x, y] of points) path.lineTo((x - left) * scale, (y - top) * scale);
}

/**
 * Adds a layer of canvas tiles, and returns a function that schedules a repaint.
 * `paint(context, {bounds, scale, size})` draws one tile in CSS pixels, and may be asynchronous.
 */
export function addCanvasLayer(className, paint) {
  const painters = new Map();
  const layer = L.gridLayer({ ...ZOOM_RANGE, className, tileSize: TILE_SIZE, keepBuffer: 1, updateWhenZooming: false });
  layer.createTile = ({ x, y, z }, done) => {
    const canvasSize = Math.round(TILE_SIZE * Math.min(devicePixelRatio, MAX_PIXEL_RATIO));
    const canvas = createElement(null, "canvas", { width: canvasSize, height: canvasSize });
    const context = canvas.getContext("2d");
    context.scale(canvasSize / TILE_SIZE, canvasSize / TILE_SIZE);
    const scale = 2 ** z;
    const bounds = [x, y, x + 1, y + 1].map((edge) => (edge * TILE_SIZE) / scale);
    const paintTile = async () => {
      context.clearRect(0, 0, TILE_SIZE, TILE_SIZE);
      await paint(context, { bounds, scale, size: TILE_SIZE });
    };
    painters.set(canvas, paintTile);
    paintTile().finally(() => done(null, canvas));
    return canvas;
  };
  layer.on("tileunload", ({ tile }) => painters.delete(tile)).addTo(map);
  let frameRequest;
  return () => {
    cancelAnimationFrame(frameRequest);
    frameRequest = requestAnimationFrame(() => painters.forEach((paintTile) => paintTile()));
  };
}

/** Shows the whole map, and adds its controls. */
export function initMapView() {
  map.invalidateSize();
  showBounds(data.bounds);
  map.setMinZoom(map.getZoom() - 3);
  if (data.origin) L.control.scale({ imperial: false }).addTo(map);
  getElement("fit").onclick = () => showBounds(data.bounds);
  new ResizeObserver(() => map.invalidateSize({ animate: false })).observe(map.getContainer());
}
