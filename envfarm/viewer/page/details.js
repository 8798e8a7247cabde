// Every metric, and what `run.json` says.
import { h } from "./dom.js";
import { stepChart } from "./overview.js";
import { card, table } from "./widgets.js";

function leaves(value, path = []) {
  const isTable = value?.constructor === Object && path.length < 8;
  if (isTable) return Object.entries(value).flatMap(([key, inner]) => leaves(inner, [...path, key]));
  return value === null ? [] : [[path.join("."), typeof value === "string" ? value : JSON.stringify(value)]];
}

function settings(title, value) {
  const row = ([key, text]) => h("tr", { "data-key": key }, h("td.mono", key), h("td.mono.wraps", text));
  return card(title, null, table(["Key", "Value"], leaves(value).map(row)));
}

export async function details({ ask, state }) {
  const { step, ...columns } = await ask("metrics");
  const { config, ...facts } = state.notes;
  return h("div.details",
    h("div.grid.small", Object.entries(columns).map(([name, values]) => stepChart(name, step, values))),
    h("div.grid.halves", settings("Config", config), settings("Run", facts)));
}
