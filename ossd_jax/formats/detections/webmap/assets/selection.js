// The outline of the selected vehicle, and the handles that move, rotate and resize it.

import { computeCorners, getBoxPoint } from "geometry";
import { getScale, map, toLatLng } from "map_view";

// In CSS pixels.
const HANDLE_SIZE = 36;
const HANDLE_OFFSET = 16;
const MIN_BOX_SIZE = 4;

const getOffset = () => HANDLE_OFFSET / getScale();
const computeSize = (handleDistance) => Math.max(2 * (handleDistance - getOffset()), MIN_BOX_SIZE / getScale());

/** `locate` gives the position of a handle, and `drag` the changes to the box when it is at (`x`, `y`). */
const HANDLES = {
  move: {
    title: "Drag to move",
    locate: (box) => [box.x, box.y],
    drag: (box, x, y) => ({ x, y }),
  },
  front: {
    title: "Drag to rotate and to set the length",
    locate: (box) => getBoxPoint(box, box.length / 2 + getOffset(), 0),
    drag: (box, x, y) => ({
      angle: Math.atan2(y - box.y, x - box.x),
      length: computeSize(Math.hypot(x - box.x, y - box.y)),
    }),
  },
  side: {
    title: "Drag to set the width",
    locate: (box) => getBoxPoint(box, 0, box.width / 2 + getOffset()),
    drag: (box, x, y) => ({
      angle: box.angle,
      width: computeSize(Math.abs((y - box.y) * Math.cos(box.angle) - (x - box.x) * Math.sin(box.angle))),
    }),
  },
};

/** Returns a function that shows a box, or hides the selection if given none. A drag calls `onEdit(changes)`. */
export function createSelectionOverlay(onEdit) {
  const outline = L.polygon([], { className: "selection", interactive: false });
  const layer = L.layerGroup([outline]);
  const markers = new Map();
  let selectedBox;

  function drawBox(box, draggedMarker) {
    outline.setLatLngs(computeCorners(box).map(toLatLng));
    for (const [marker, handle] of markers)
      if (marker !== draggedMarker) marker.setLatLng(toLatLng(handle.locate(box)));
  }

  for (const [name, handle] of Object.entries(HANDLES)) {
    const icon = L.divIcon({ className: `handle ${name}`, iconSize: [HANDLE_SIZE, HANDLE_SIZE] });
    const zIndexOffset = name === "move" ? 2000 : 1000;
    const marker = L.marker([0, 0], { icon, zIndexOffset, title: handle.title, draggable: true, keyboard: false });
    const getChanges = () => handle.drag(selectedBox, marker.getLatLng().lng, marker.getLatLng().lat);
    marker.on("drag", () => drawBox({ ...selectedBox, ...getChanges() }, marker));
    marker.on("dragend", () => onEdit(getChanges()));
    // With no listener, Leaflet would pass a click on the handle to the map.
    marker.on("click", () => {});
    markers.set(marker.addTo(layer), handle);
  }
  map.on("zoomend", () => selectedBox && drawBox(selectedBox));

  return (box) => {
    selectedBox = box;
    if (!box) return layer.remove();
    drawBox(box);
    layer.addTo(map);
  };
}
