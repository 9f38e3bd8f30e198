// Draws the zones in the colours of the selected metric, and labels those that are large enough on screen.

import { createElement } from "dom";
import { boundsIntersect } from "geometry";
import { addCanvasLayer, getScale, getViewBounds, map, toLatLng, traceRing } from "map_view";
import { data } from "payload";
import { subscribe } from "store";
import { colourScale, formatMetric, getZoneColour, metrics } from "zone_metrics";

const MAX_LABELS = 60;
// Sizes of a zone on screen, in CSS pixels.
const MIN_OUTLINED_SIZE = 10;
const MIN_LABELLED_SIZE = 36;
/** From this many CSS pixels per metre, the fill is faint so that it does not tint the vehicles under review. */
const DETAIL_SCALE = 8;
const labelLayer = L.layerGroup();

function paintZones(context, tile) {
  const fillOpacity = colourScale.metric && tile.scale < DETAIL_SCALE ? 0.22 : 0.04;
  data.zones.forEach(({ bounds, rings }, index) => {
    if (!bounds || !boundsIntersect(bounds, tile.bounds, 2 / tile.scale)) return;
    const [left, top, right, bottom] = bounds.map((edge, axis) => (edge - tile.bounds[axis % 2]) * tile.scale);
    const size = Math.max(right - left, bottom - top);
    context.fillStyle = getZoneColour(index);
    if (size < MIN_OUTLINED_SIZE) {
      context.globalAlpha = 0.6;
      context.fillRect(left, top, right - left, bottom - top);
      return;
    }
    const path = new Path2D();
    for (const ring of rings) traceRing(path, ring, tile);
    context.strokeStyle = context.fillStyle;
    context.lineWidth = size < MIN_LABELLED_SIZE ? 1 : 2;
    context.globalAlpha = fillOpacity;
    context.fill(path, "evenodd");
    context.globalAlpha = 1;
    context.stroke(path);
  });
}

function formatLabelValue(index) {
  if (metrics[0].getValue(index) === null) return "not searched";
  if (data.dates) return `${formatMetric(metrics[0], index)} → ${formatMetric(metrics[1], index)}`;
  return formatMetric(metrics[0], index);
}

function addLabel(index) {
  const label = createElement(null, "div", { className: "zone-label" });
  createElement(label, "span", { textContent: data.zones[index].name });
  createElement(label, "b", { textContent: formatLabelValue(index) });
  const icon = L.divIcon({ html: label, className: "", iconSize: [0, 0] });
  L.marker(toLatLng(data.zones[index].labelPoint), { icon, interactive: false, keyboard: false }).addTo(labelLayer);
  return label;
}

function updateLabels() {
  labelLayer.clearLayers();
  if (document.body.classList.contains("reviewing")) return;
  const view = getViewBounds();
  const getSize = (index) => {
    const [left, top, right, bottom] = data.zones[index].bounds;
    return Math.max(right - left, bottom - top) * getScale();
  };
  const isLabelled = (index) => {
    const { labelPoint } = data.zones[index];
    return labelPoint && boundsIntersect([...labelPoint, ...labelPoint], view) && getSize(index) >= MIN_LABELLED_SIZE;
  };
  const indices = [...data.zones.keys()].filter(isLabelled).sort((a, b) => getSize(b) - getSize(a));
  const occupiedBounds = [];
  for (const label of indices.slice(0, MAX_LABELS).map(addLabel)) {
    const { left, top, right, bottom } = label.getBoundingClientRect();
    const bounds = [left, top, right, bottom];
    if (occupiedBounds.some((other) => boundsIntersect(other, bounds))) label.style.visibility = "hidden";
    else occupiedBounds.push(bounds);
  }
}

export function initZoneLayer() {
  if (!data.zones.length) return;
  subscribe(addCanvasLayer("zones", paintZones));
  subscribe(updateLabels);
  labelLayer.addTo(map);
  map.on("moveend", updateLabels);
}
