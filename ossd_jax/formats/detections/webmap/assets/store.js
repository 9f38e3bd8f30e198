// The state of the page: the vehicles, their edit history, the filter, and the counts that follow from them.

import { boundsIntersect, containsPoint } from "geometry";
import { data } from "payload";

const listeners = [];
const history = [];
const redoStack = [];

/** An edit replaces an element, and a deleted vehicle keeps its index. */
export const vehicles = data.vehicles.x.map((x, index) => ({
  index,
  x,
  y: data.vehicles.y[index],
  length: data.vehicles.length[index],
  width: data.vehicles.width[index],
  angle: data.vehicles.angle[index],
  category: data.vehicles.category[index],
  imageIndex: data.vehicles.imageIndex[index],
  zoneIndices: data.vehicleZones?.[index] ?? [],
  score: data.fields.score[index] ?? 1,
  frontScore: data.fields.front_score[index] ?? 0.5,
  isFrontKnown: Boolean(data.fields.front_known?.[index]),
  isReviewed: Boolean(data.fields.reviewed?.[index]),
  isMoved: false,
  isDeleted: false,
}));

export const filter = { minScore: data.minScore, categories: data.categories.map(() => true) };

/** `byCategory` ignores the category filter. `byZone` has one row of category counts for each zone. */
export const counts = { vehicles: [], byCategory: [], byZone: new Int32Array(), zoneTotals: new Int32Array() };

/** The x, y and radius of each of `counts.vehicles`, packed because every map tile scans them. */
let boundingCircles = new Float64Array();

/** Returns the counted vehicles within `margin` of [`left`, `top`, `right`, `bottom`], or with their centre in it. */
export function findVehicles([left, top, right, bottom], margin = null) {
  const matches = [];
  for (let index = 0; index < counts.vehicles.length; index++) {
    const x = boundingCircles[3 * index];
    const y = boundingCircles[3 * index + 1];
    const radius = margin === null ? 0 : boundingCircles[3 * index + 2] + margin;
    if (x >= left - radius && x <= right + radius && y >= top - radius && y <= bottom + radius) {
      matches.push(counts.vehicles[index]);
    }
  }
  return matches;
}

export const isCounted = (vehicle) =>
  !vehicle.isDeleted && vehicle.score >= filter.minScore && filter.categories[vehicle.category];
export const hasArrowhead = (vehicle) => vehicle.isFrontKnown || vehicle.frontScore >= data.minFrontScore;
export const getEdits = () => history.map(({ index, changes }) => [index, changes]);
export const canUndo = () => history.length > 0;
export const canRedo = () => redoStack.length > 0;

/** Calls `listener` after each change of the vehicles or the filter. */
export const subscribe = (listener) => listeners.push(listener);

/** Recomputes `counts` and calls the listeners. */
export function publishChange() {
  const categoryCount = data.categories.length;
  if (boundingCircles.length < 3 * vehicles.length) boundingCircles = new Float64Array(3 * vehicles.length);
  counts.vehicles = [];
  counts.byCategory = data.categories.map(() => 0);
  counts.byZone = new Int32Array(data.zones.length * categoryCount);
  counts.zoneTotals = new Int32Array(data.zones.length);
  for (const vehicle of vehicles) {
    if (vehicle.isDeleted || vehicle.score < filter.minScore) continue;
    counts.byCategory[vehicle.category]++;
    if (!filter.categories[vehicle.category]) continue;
    const offset = 3 * counts.vehicles.length;
    boundingCircles[offset] = vehicle.x;
    boundingCircles[offset + 1] = vehicle.y;
    boundingCircles[offset + 2] = (vehicle.length + vehicle.width) / 2;
    counts.vehicles.push(vehicle);
    for (const zoneIndex of vehicle.zoneIndices) {
      counts.byZone[zoneIndex * categoryCount + vehicle.category]++;
      counts.zoneTotals[zoneIndex]++;
    }
  }
  for (const listener of listeners) listener();
}

/** Returns the indices of the zones that contain (`x`, `y`). */
export function findZones(x, y) {
  const point = [x, y, x, y];
  return [...data.zones.keys()].filter((index) => {
    const { bounds, rings } = data.zones[index];
    return bounds && boundsIntersect(bounds, point) && containsPoint(rings, x, y);
  });
}

/** Returns `preferredIndex` if that image contains (`x`, `y`), else the image drawn there, else -1. */
export function findImage(x, y, preferredIndex) {
  const contains = (rings) => !rings || containsPoint(rings, x, y);
  if (preferredIndex !== undefined && contains(data.images[preferredIndex].rings)) return preferredIndex;
  return data.images.findLastIndex(({ rings, displayRings }) => contains(rings) && contains(displayRings));
}

function applyEdit(index, changes) {
  const previous = vehicles[index];
  const vehicle = { index, frontScore: 0.5, ...previous, ...changes, score: 1, isReviewed: true };
  if (changes.isFrontKnown) vehicle.frontScore = 1;
  if ("x" in changes || "angle" in changes) vehicle.isMoved = true;
  if ("x" in changes) {
    const countsImage = (zoneIndex) => [null, vehicle.imageIndex].includes(data.zones[zoneIndex].imageIndex);
    vehicle.zoneIndices = findZones(vehicle.x, vehicle.y).filter(countsImage);
  }
  vehicles[index] = vehicle;
  history.push({ index, changes, previous });
}

function revertEdit() {
  const edit = history.pop();
  if (edit.previous) vehicles[edit.index] = edit.previous;
  else vehicles.pop();
  return edit;
}

/**
 * Applies `changes` to the vehicle at `index`, or adds one if `index` is `vehicles.length`, and marks it as reviewed.
 * With `merge`, it joins the previous undo step if that changed the same vehicle.
 */
export function editVehicle(index, changes, { merge = false } = {}) {
  const earlierChanges = merge && history.at(-1)?.index === index ? revertEdit().changes : {};
  applyEdit(index, { ...earlierChanges, ...changes });
  redoStack.length = 0;
  publishChange();
}

/** Reverts the last edit, and returns the index of its vehicle. */
export function undoEdit() {
  const edit = revertEdit();
  redoStack.push(edit);
  publishChange();
  return edit.index;
}

/** Repeats the last reverted edit, and returns the index of its vehicle. */
export function redoEdit() {
  const { index, changes } = redoStack.pop();
  applyEdit(index, changes);
  publishChange();
  return index;
}

/** Replaces the history with `edits`, which come from `getEdits`. */
export function replaceEdits(edits) {
  while (history.length) revertEdit();
  redoStack.length = 0;
  for (const [index, changes] of edits) applyEdit(index, changes);
  publishChange();
}
