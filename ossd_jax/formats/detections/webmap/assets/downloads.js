// Downloads of exactly the vehicles that the page counts, and of the zone table.

import { computeGroundCorners } from "coordinates";
import { downloadFile, formatCsv, getElement } from "dom";
import { data } from "payload";
import { createVehicleRecord, createZoneRecord, roundNumber, vehicleFields } from "records";
import { canUndo, counts, filter, subscribe } from "store";
import { formatCount } from "zone_metrics";

const getFileName = (suffix) => `${data.fileStem}${canUndo() ? "-reviewed" : ""}${suffix}`;

function formatFeature(vehicle, index) {
  const properties = createVehicleRecord(vehicle);
  const corners = computeGroundCorners(properties).map((corner) => corner.map((degrees) => roundNumber(degrees, 8)));
  const geometry = { type: "Polygon", coordinates: [[...corners, corners[0]]] };
  return `${index ? "," : ""}\n${JSON.stringify({ type: "Feature", properties, geometry })}`;
}

function downloadVehicleLayer() {
  const metadata = { ...data.metadata.value, min_score: filter.minScore, score_threshold: null };
  const members = JSON.stringify({ type: "FeatureCollection", [data.metadata.member]: metadata }).slice(0, -1);
  const parts = [`${members},"features":[`, ...counts.vehicles.map(formatFeature), "\n]}\n"];
  downloadFile(getFileName(".geojson"), parts, "application/geo+json");
}

function downloadVehicleTable() {
  const records = counts.vehicles.map(createVehicleRecord);
  const rows = records.map((record) => vehicleFields.map((name) => record[name]));
  downloadFile(getFileName(".csv"), formatCsv([vehicleFields, ...rows]), "text/csv");
}

function downloadZoneTable() {
  const records = data.zones.map((_, index) => createZoneRecord(index));
  const rows = records.map((record) => data.zoneTable.fieldNames.map((name) => record[name]));
  downloadFile(getFileName(".zones.csv"), formatCsv([data.zoneTable.fieldNames, ...rows]), "text/csv");
}

export function initDownloads() {
  const menu = getElement("downloads");
  const isOnGround = data.images.every((image) => image.isOnGround);
  Object.assign(getElement("download-geojson"), { onclick: downloadVehicleLayer, hidden: !isOnGround });
  Object.assign(getElement("download-csv"), { onclick: downloadVehicleTable });
  Object.assign(getElement("download-zones"), { onclick: downloadZoneTable, hidden: !data.zones.length });
  addEventListener("click", ({ target }) => target.closest("#downloads summary") || (menu.open = false));
  subscribe(() => {
    getElement("download-note").textContent = `Vehicles counted now: ${formatCount(counts.vehicles.length)}`;
  });
}
