// Draws the embedded imagery, with one layer for each date, and applies the brightness control.

import { getElement } from "dom";
import { boundsIntersect, computeBounds } from "geometry";
import { addCanvasLayer, map, traceRing } from "map_view";
import { data } from "payload";

/** The thumbnail is drawn below this many screen pixels per image pixel. */
const MAX_THUMBNAIL_SCALE = 1 / 6;
/** In image pixels. It hides the seams between the cells of a mesh. */
const CELL_OVERLAP = 2;
const imagePromises = new Map();
const repaintFunctions = [];
const displayBounds = data.images.map(({ displayRings }) => displayRings && computeBounds(displayRings.flat()));
let topImageIndex;

function loadImage(url) {
  if (!imagePromises.has(url)) {
    const load = (onload, onerror) => Object.assign(new Image(), { onload, onerror, src: url });
    imagePromises.set(
      url,
      new Promise(load).then((event) => event.target),
    );
  }
  return imagePromises.get(url);
}

const loadTileImage = (tile, scale) =>
  loadImage(tile.pixelSize * scale * devicePixelRatio > MAX_THUMBNAIL_SCALE ? tile.image : tile.thumbnail);

/** Draws the cell at `row` and `column` of a tile's `mesh` as a parallelogram. */
function drawCell(context, image, mesh, row, column, { bounds: [left, top], scale }) {
  const [x, y] = mesh[row][column];
  const [rightX, rightY] = mesh[row][column + 1];
  const [bottomX, bottomY] = mesh[row + 1][column];
  const width = image.width / (mesh.length - 1);
  const height = image.height / (mesh.length - 1);
  const xAxis = [(rightX - x) / width, (rightY - y) / width];
  const yAxis = [(bottomX - x) / height, (bottomY - y) / height];
  const size = [width + CELL_OVERLAP, height + CELL_OVERLAP];
  context.save();
  context.transform(...[...xAxis, ...yAxis, x - left, y - top].map((value) => value * scale));
  context.drawImage(image, column * width, row * height, ...size, 0, 0, ...size);
  context.restore();
}

function drawTile(context, image, { mesh, imageIndex }, view) {
  const { displayRings } = data.images[imageIndex];
  context.save();
  if (displayRings && imageIndex !== topImageIndex) {
    const path = new Path2D();
    for (const ring of displayRings) traceRing(path, ring, view);
    context.clip(path, "evenodd");
  }
  for (let row = 0; row < mesh.length - 1; row++) {
    for (let column = 0; column < mesh.length - 1; column++) drawCell(context, image, mesh, row, column, view);
  }
  context.restore();
}

async function paintImagery(tiles, context, view) {
  const isOnTop = (tile) => tile.imageIndex === topImageIndex;
  const isDisplayed = ({ imageIndex }) => boundsIntersect(displayBounds[imageIndex] ?? view.bounds, view.bounds);
  const visibleTiles = tiles
    .filter((tile) => boundsIntersect(tile.bounds, view.bounds) && (isOnTop(tile) || isDisplayed(tile)))
    .sort((a, b) => isOnTop(a) - isOnTop(b));
  const images = await Promise.all(visibleTiles.map((tile) => loadTileImage(tile, view.scale)));
  visibleTiles.forEach((tile, index) => drawTile(context, images[index], tile, view));
}

/** Draws the image at `index` above those that overlap it, or restores the normal order if `index` is undefined. */
export function raiseImage(index) {
  if (index === topImageIndex || data.images.length === 1) return;
  topImageIndex = index;
  for (const repaint of repaintFunctions) repaint();
}

export function initImageryLayer() {
  for (const date of new Set(data.images.map((image) => image.date))) {
    const tiles = data.tiles.filter((tile) => data.images[tile.imageIndex].date === date);
    repaintFunctions.push(addCanvasLayer(`imagery ${date ?? ""}`, paintImagery.bind(null, tiles)));
  }
  getElement("brightness-control").hidden = !data.tiles.length;
  getElement("brightness").oninput = ({ target }) => {
    const brightness = 2 ** target.valueAsNumber;
    map.getContainer().style.setProperty("--imagery-filter", `brightness(${brightness})`);
    getElement("brightness-value").textContent = `${Math.round(100 * brightness)}%`;
  };
}
