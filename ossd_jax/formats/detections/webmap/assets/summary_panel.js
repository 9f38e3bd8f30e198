// The title, the totals and the filter controls, and the date switch of a comparison.

import { createElement, getElement } from "dom";
import { getViewBounds, map } from "map_view";
import { data, formatCategory } from "payload";
import { counts, filter, findVehicles, publishChange, subscribe } from "store";
import { formatCount } from "zone_metrics";

function updateCountInView() {
  getElement("in-view").textContent = formatCount(findVehicles(getViewBounds()).length);
}

function addCategoryRow({ colour }, category) {
  const label = createElement(getElement("categories"), "label");
  const checkbox = createElement(label, "input", { type: "checkbox" });
  createElement(label, "i").style.background = colour;
  createElement(label, "span", { textContent: formatCategory(category) });
  const count = createElement(label, "b");
  checkbox.onchange = () => {
    filter.categories[category] = checkbox.checked;
    publishChange();
  };
  subscribe(() => {
    checkbox.checked = filter.categories[category];
    count.textContent = formatCount(counts.byCategory[category]);
  });
}

function initScoreSlider() {
  const slider = getElement("score");
  slider.min = Math.floor(data.minScore * 100 + 1e-9) / 100;
  slider.oninput = () => {
    filter.minScore = Math.max(slider.valueAsNumber, data.minScore);
    publishChange();
  };
  subscribe(() => {
    slider.value = filter.minScore === data.minScore ? slider.min : filter.minScore;
    getElement("score-value").textContent = filter.minScore.toFixed(2);
  });
  getElement("score-control").hidden = false;
}

function showDate(date) {
  map.getContainer().dataset.date = date;
  for (const button of getElement("dates").children) button.setAttribute("aria-pressed", button.value === date);
}

function initDateSwitch() {
  for (const [date, { label, count }] of Object.entries(data.dates)) {
    const button = getElement("dates").querySelector(`[value=${date}]`);
    createElement(button, "small", { textContent: label });
    button.onclick = () => showDate(date);
    getElement(`${date}-count`).textContent = formatCount(count);
  }
  addEventListener("keydown", (event) => {
    if (event.key.toLowerCase() !== "s" || event.ctrlKey || event.metaKey || event.target.type === "search") return;
    showDate(map.getContainer().dataset.date === "after" ? "before" : "after");
  });
  showDate("after");
  getElement("dates").hidden = getElement("date-totals").hidden = false;
  getElement("totals").hidden = true;
}

export function initSummaryPanel() {
  getElement("title").textContent = getElement("title").title = document.title;
  data.categories.forEach(addCategoryRow);
  if (data.dates) initDateSwitch();
  else initScoreSlider();
  getElement("panel-toggle").onclick = ({ currentTarget }) =>
    currentTarget.setAttribute("aria-expanded", !document.body.classList.toggle("collapsed"));
  map.on("moveend", updateCountInView);
  subscribe(() => {
    getElement("count").textContent = formatCount(counts.vehicles.length);
    updateCountInView();
  });
}
