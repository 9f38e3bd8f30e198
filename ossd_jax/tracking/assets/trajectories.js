// The trajectory page. Its data is in metres on the ground, with y down.

import { createElement, downloadFile, formatCsv, getElement } from "dom";

const KMH_PER_MPS = 3.6;
const MAX_TABLE_ROWS = 2000;
const data = JSON.parse(getElement("data").textContent);
const { summary } = data.tables;
const map = L.map("map", { crs: L.CRS.Simple, preferCanvas: true, minZoom: -6, zoomSnap: 0, attributionControl: false });

const toLatLng = ([x, y]) => [-y, x];
const listRows = (table) => Object.values(table)[0].map((_, row) => Object.values(table).map((column) => column[row]));

function formatTime(seconds) {
  const total = Math.round(seconds);
  return `${Math.floor(total / 60)}:${String(total % 60).padStart(2, "0")}`;
}

function createTrackPopup(index) {
  const table = createElement(null, "table");
  const formatSpeed = (name) => `${(summary[name][index] * KMH_PER_MPS).toFixed(0)} km/h`;
  const fields = {
    track: summary.track_id[index],
    class: summary.class[index],
    time: `${formatTime(summary.start[index])}–${formatTime(summary.end[index])}`,
    length: `${summary.length_m[index]} m`,
    "mean speed": formatSpeed("mean_speed"),
    "top speed": formatSpeed("max_speed"),
  };
  for (const [name, value] of Object.entries(fields)) {
    const row = createElement(table, "tr");
    createElement(row, "th", { textContent: name });
    createElement(row, "td", { textContent: value });
  }
  return table;
}

function drawTrack({ outline, runs = [] }, index) {
  const layers = runs.map(({ level, points }) =>
    L.polyline(points.map(toLatLng), { color: data.speedColours[level], weight: 3, opacity: 0.85 }),
  );
  if (outline) layers.push(L.polygon(outline.map(toLatLng), { color: data.parkedColour, weight: 1, fillOpacity: 0.1 }));
  L.featureGroup(layers).bindPopup(() => createTrackPopup(index)).addTo(map);
}

function drawShape({ name, isLine, parts }) {
  const points = parts.map((part) => part.map(toLatLng));
  const outline = L.polyline(points, { color: "#fff", weight: isLine ? 4 : 2, dashArray: isLine ? null : "6" }).addTo(map);
  const label = createElement(null, "span", { textContent: name });
  const position = isLine ? points[0][0] : outline.getBounds().getCenter();
  L.tooltip({ permanent: true, direction: "center" }).setLatLng(position).setContent(label).addTo(map);
}

function addCountTable(title, fileName, table) {
  const heading = createElement(getElement("tables"), "h2", { textContent: title });
  const header = Object.keys(table);
  const rows = listRows(table);
  const download = () => downloadFile(fileName, formatCsv([header, ...rows]), "text/csv");
  createElement(heading, "button", { textContent: "Download CSV", onclick: download });
  const countedRows = rows.filter((row) => row.at(-1) > 0);
  if (!countedRows.length) {
    createElement(getElement("tables"), "p", { textContent: "None." });
    return;
  }
  const element = createElement(getElement("tables"), "table");
  const headerRow = createElement(createElement(element, "thead"), "tr");
  for (const name of ["time", ...header.slice(2)]) createElement(headerRow, "th", { textContent: name });
  const body = createElement(element, "tbody");
  for (const [start, end, ...cells] of countedRows.slice(0, MAX_TABLE_ROWS)) {
    const row = createElement(body, "tr");
    for (const text of [`${formatTime(start)}–${formatTime(end)}`, ...cells]) createElement(row, "td", { textContent: text });
  }
  if (countedRows.length > MAX_TABLE_ROWS) element.createCaption().textContent = `The first ${MAX_TABLE_ROWS} rows`;
}

function showCoordinates({ latlng }) {
  const [x, y, depth] = data.groundToFirstFrame.map((row) => row[0] * latlng.lng - row[1] * latlng.lat + row[2]);
  getElement("cursor").textContent = `x ${Math.round(x / depth)}, y ${Math.round(y / depth)} in the first frame`;
}

const bounds = data.mosaic.bounds.map(toLatLng);
L.imageOverlay(data.mosaic.url, bounds, { pane: "tilePane" }).addTo(map);
map.fitBounds(bounds).on("preclick", showCoordinates);
data.tracks.forEach(drawTrack);
data.shapes.forEach(drawShape);

const movingCount = summary.moving.filter(Boolean).length;
getElement("name").textContent = data.name;
getElement("totals").textContent =
  `${movingCount} moving and ${summary.moving.length - movingCount} stationary vehicles in ${formatTime(data.duration)} min`;
data.speedColours.forEach((colour, level) => {
  const upperLimit = level + 1 < data.speedColours.length ? `–${(level + 1) * data.speedStep}` : "+";
  createElement(getElement("legend"), "span", { textContent: level * data.speedStep + upperLimit }).style.background = colour;
});
if (data.tables.lines) {
  addCountTable("Line crossings", "lines.csv", data.tables.lines);
  createElement(getElement("tables"), "p", { textContent: "Left and right are as seen from a line's label, looking along it." });
}
if (data.tables.turns) addCountTable("Turning movements", "turns.csv", data.tables.turns);
