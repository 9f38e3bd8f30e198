// Draws the counted vehicles, and finds the one at a position.

import { createElement } from "dom";
import { computeArrowhead, computeCorners, computeDistanceToBox } from "geometry";
import { addCanvasLayer, getScale, traceRing } from "map_view";
import { data } from "payload";
import { findVehicles, hasArrowhead, subscribe } from "store";

// Lengths on screen, in CSS pixels.
const MIN_OUTLINE_LENGTH = 7;
const MIN_ARROWHEAD_LENGTH = 12;
const MIN_THICK_LINE_LENGTH = 28;
const PICK_TOLERANCE = matchMedia("(pointer: coarse)").matches ? 12 : 4;
/** The rasterizer's time grows faster than the size of a path. */
const VEHICLES_PER_PATH = 64;
const DOTS_PER_TILE = 200;
const MEDIAN_LENGTH = Float64Array.from(data.vehicles.length).sort()[data.vehicles.x.length >> 1];

const dotContext = createElement(null, "canvas", { width: DOTS_PER_TILE, height: DOTS_PER_TILE }).getContext("2d");

/** Draws each of `vehicles` as one cell of a coarse bitmap, which is much faster than a draw call for each. */
function paintDots(context, vehicles, { bounds: [left, top, right], size }) {
  const mask = dotContext.createImageData(DOTS_PER_TILE, DOTS_PER_TILE);
  const cellSize = (right - left) / DOTS_PER_TILE;
  for (const { x, y } of vehicles) {
    const column = Math.floor((x - left) / cellSize);
    const row = Math.floor((y - top) / cellSize);
    if (Math.min(row, column) < 0 || Math.max(row, column) >= DOTS_PER_TILE) continue;
    mask.data[4 * (row * DOTS_PER_TILE + column) + 3] = 255;
  }
  dotContext.putImageData(mask, 0, 0);
  dotContext.globalCompositeOperation = "source-in";
  dotContext.fillStyle = context.fillStyle;
  dotContext.fillRect(0, 0, DOTS_PER_TILE, DOTS_PER_TILE);
  context.imageSmoothingEnabled = false;
  context.drawImage(dotContext.canvas, 0, 0, size, size);
}

function paintOutlines(context, vehicles, tile) {
  context.lineCap = "square";
  context.lineWidth = MEDIAN_LENGTH * tile.scale < MIN_THICK_LINE_LENGTH ? 1 : 2;
  for (let start = 0; start < vehicles.length; start += VEHICLES_PER_PATH) {
    const outlines = new Path2D();
    const arrowheads = new Path2D();
    for (const vehicle of vehicles.slice(start, start + VEHICLES_PER_PATH)) {
      traceRing(outlines, computeCorners(vehicle), tile);
      if (hasArrowhead(vehicle) && vehicle.length * tile.scale >= MIN_ARROWHEAD_LENGTH) {
        traceRing(arrowheads, computeArrowhead(vehicle), tile);
      }
    }
    context.stroke(outlines);
    context.fill(arrowheads);
  }
}

function paintVehicles(context, tile) {
  const groups = data.categories.map(() => ({ dots: [], outlines: [] }));
  for (const vehicle of findVehicles(tile.bounds, 2 / tile.scale)) {
    const { dots, outlines } = groups[vehicle.category];
    (vehicle.length * tile.scale < MIN_OUTLINE_LENGTH ? dots : outlines).push(vehicle);
  }
  groups.forEach(({ dots, outlines }, category) => {
    context.fillStyle = context.strokeStyle = data.categories[category].colour;
    if (dots.length) paintDots(context, dots, tile);
    paintOutlines(context, outlines, tile);
  });
}

/** Returns the counted vehicle at (`x`, `y`), if there is one within the pointer's tolerance. */
export function pickVehicle(x, y) {
  const tolerance = PICK_TOLERANCE / getScale();
  const computeCentreDistance = (vehicle) => Math.hypot(vehicle.x - x, vehicle.y - y);
  const compareDistances = (a, b) =>
    computeDistanceToBox(a, x, y) - computeDistanceToBox(b, x, y) ||
    computeCentreDistance(a) - computeCentreDistance(b);
  return findVehicles([x, y, x, y], tolerance)
    .filter((vehicle) => computeDistanceToBox(vehicle, x, y) <= tolerance)
    .sort(compareDistances)[0];
}

export function initVehicleLayer() {
  subscribe(addCanvasLayer("vehicles", paintVehicles));
}
