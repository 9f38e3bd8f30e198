// The numbers that the page shows for each zone, and the colour scale of the selected one.

import { data } from "payload";
import { counts } from "store";

const SQUARE_METRES_PER_HECTARE = 10_000;
export const COLOUR_STOPS = ["#1fa2ff", "#8f6bf5", "#ee4fa4", "#ff4326"];
const NO_DATA_COLOUR = "#9aa4b1";
const NUMBER_FORMATS = [0, 1].map(
  (digits) => new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
);

export const formatCount = NUMBER_FORMATS[0].format;
export const getSearchedPercentage = (index) => Math.round(100 * (data.zones[index].searchedFraction ?? 1));

/** The occupancy of a partly searched zone is a lower bound. */
function formatOccupancy(fraction, index) {
  const isLowerBound = index !== undefined && getSearchedPercentage(index) < 100;
  return `${isLowerBound ? "≥" : ""}${formatCount(100 * fraction)}%`;
}

/** Returns the number of counted vehicles of each category in the zone at `index`. */
export const getCategoryCounts = (index) =>
  counts.byZone.subarray(index * data.categories.length, (index + 1) * data.categories.length);

/** Returns the number of counted vehicles in the zone at `index`, or null if it was not searched. */
export function getVehicleCount(index) {
  const count = counts.zoneTotals[index];
  return count || data.zones[index].isSearched ? count : null;
}

function divideCount(index, divisor) {
  const count = getVehicleCount(index);
  return count !== null && divisor ? count / divisor : null;
}

export const getDensity = (index) => divideCount(index, data.zones[index].searchedM2 / SQUARE_METRES_PER_HECTARE);
export const getOccupancy = (index) => divideCount(index, data.zones[index].capacity);

function createCountMetrics() {
  const metrics = [
    { label: "Vehicles", getValue: getVehicleCount, format: formatCount },
    { label: "Per ha", legend: "Vehicles per hectare", getValue: getDensity, format: NUMBER_FORMATS[1].format },
  ];
  if (data.zones.some((zone) => zone.capacity)) {
    metrics.push({ label: "Occupancy", legend: "Occupancy", getValue: getOccupancy, format: formatOccupancy, max: 1 });
  }
  return metrics;
}

function createComparisonMetrics() {
  return Object.entries(data.zoneTable.comparisonFields).map(([label, field]) => ({
    label: label[0].toUpperCase() + label.slice(1),
    getValue: (index) => data.zoneTable.fields[field][index],
    format: formatCount,
  }));
}

/** The columns of the zone table. Those with a `legend` can colour the zones. */
export const metrics = data.zoneTable?.comparisonFields ? createComparisonMetrics() : createCountMetrics();

export const formatMetric = (metric, index) => {
  const value = metric.getValue(index);
  return value === null ? "–" : metric.format(value, index);
};

/** `metric` is undefined if the zones are not coloured. */
export const colourScale = { metric: undefined, max: 1 };

/** Colours the zones by `metric`. The range then stays fixed, so that a filter visibly changes the colours. */
export function selectColourMetric(metric) {
  const maxValue = data.zones.reduce((max, _, index) => Math.max(max, metric?.getValue(index) ?? 0), 0);
  Object.assign(colourScale, { metric, max: metric?.max ?? (Math.ceil(maxValue) || 1) });
}

const parseColour = (hex) => [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));
const STOP_CHANNELS = COLOUR_STOPS.map(parseColour);

/** Returns the CSS colour of the zone at `index`. */
export function getZoneColour(index) {
  if (!colourScale.metric) return "#ffffff";
  const value = colourScale.metric.getValue(index);
  if (value === null) return NO_DATA_COLOUR;
  const position = Math.min(value / colourScale.max, 1) * (COLOUR_STOPS.length - 1);
  const lower = STOP_CHANNELS[Math.floor(position)];
  const upper = STOP_CHANNELS[Math.ceil(position)];
  return `rgb(${lower.map((channel, axis) => Math.round(channel + (upper[axis] - channel) * (position % 1)))})`;
}
