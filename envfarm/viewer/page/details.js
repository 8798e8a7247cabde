// Every metric, and what `run.json` says.
import { h } from "./dom.js";
import { brief } from "./format.js";
import { stepChart } from "./overview.js";
import { card, table } from "./widgets.js";

function leaves(value, path = []) {
  const isTable = value?.constructor === Object && path.length < 8;
  if (isTable) return Object.entries(value).flatMap(([key, inner]) => leaves(inner, [...path, key]));
  return value === null ? [] : [[path.join("."), typeof value === "string" ? value : JSON.stringify(value)]];
}

function settings(title, value) {
  const row = ([key, text]) => h("tr", { "data-key": key }, h("td.mono.wraps", key), h("td.mono.wraps", text));
  return card(title, null, table(["Key", "Value"], leaves(value).map(row)));
}

export async function details({ ask, state }) {
  const { step, ...columns } = await ask("metrics");
  const { config, ...facts } = state.notes;
  const isConstant = ([, values]) => values.every((value) => value === values[0]);
  const [all, constants] = [Object.entries(columns), Object.entries(columns).filter(isConstant)];
  return h("div.details",
    h("div.grid.small", all.filter((each) => !isConstant(each)).map(([name, values]) => stepChart(name, step, values))),
    constants.length > 0 && card("The same at every step", null,
      h("div.facts.muted", constants.map(([name, values]) => h("span", name, " ", h("b", brief(values[0])))))),
    h("div.grid.halves", settings("Config", config), settings("Run", facts)));
}
