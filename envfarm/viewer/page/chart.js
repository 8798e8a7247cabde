// A chart that stretches with its card: SVG for the data, and HTML for all text.
import { h, morph } from "./dom.js";
import { brief } from "./format.js";
import { go } from "./route.js";

const MOST_DOTS = 40;
const MOST_UNSMOOTHED = 120;
const CLOCK_STEPS = [1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400];

// By title, the point under the pointer or the arrow keys. It outlives an update.
const cursors = new Map();

function roundStep(span) {
  const unit = 10 ** Math.floor(Math.log10(span));
  return [1, 2, 5, 10].map((factor) => factor * unit).find((step) => step >= span);
}

function multiples(low, high, step) {
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.min(12, Math.floor(high / step + 1e-9) - first + 1);
  return Array.from({ length }, (_, at) => (first + at) * step);
}

function yAxis(values, { isShare, isWhole }) {
  const finite = values.filter(Number.isFinite);
  const low = finite.reduce((a, b) => Math.min(a, b), 0);
  const high = finite.reduce((a, b) => Math.max(a, b), isShare ? 1 : 0);
  const step = Math.max(roundStep((high - low || 1) / 4), isWhole ? 1 : 0);
  const [bottom, top] = [Math.floor(low / step) * step, Math.ceil((high === low ? 1 : high) / step) * step];
  return { ticks: multiples(bottom, top, step), at: (y) => (100 * (top - y)) / (top - bottom) };
}

export function xAxis(low, high, clock) {
  const least = Math.max(1, (high - low) / 6);
  const step = (clock && CLOCK_STEPS.find((each) => each >= least)) || roundStep(least);
  const at = (x) => (high > low ? (100 * (x - low)) / (high - low) : 50);
  const label = (x) => h("span", { style: { left: `${at(x)}%` } }, (clock ?? brief)(x));
  return { at, labels: h("div.x-labels", { "aria-hidden": "true" }, multiples(low, high, step).map(label)) };
}

function stacked(series) {
  let floor = series[0].values.map(() => 0);
  return series.map((each) => {
    const low = floor;
    floor = low.map((base, at) => base + (Number.isFinite(each.values[at]) ? each.values[at] : 0));
    return { ...each, low, high: floor, drawn: floor };
  });
}

/** The mean of the points within a fiftieth of the curve on either side. */
function smoothed(values) {
  const reach = Math.ceil(values.length / 50);
  const totals = [0];
  for (const value of values) totals.push(totals.at(-1) + value);
  return values.map((_, at) => {
    const [from, to] = [Math.max(0, at - reach), Math.min(values.length, at + reach + 1)];
    return (totals[to] - totals[from]) / (to - from);
  });
}

function paths({ values, drawn = values, low, high, tone = 1 }, point, isStacked) {
  const known = drawn.flatMap((value, at) => (Number.isFinite(value) ? [at] : []));
  const isKnown = (at) => Number.isFinite(drawn[at]);
  const line = known.map((at) => (isKnown(at - 1) ? "L" : "M") + point(at, drawn[at]));
  const isDot = (at) => (!isStacked && known.length <= MOST_DOTS) || !(isKnown(at - 1) || isKnown(at + 1));
  const dots = known.filter(isDot).map((at) => `M${point(at, drawn[at])}h0`);
  const edge = low && [...known.map((at) => point(at, high[at])), ...known.map((at) => point(at, low[at])).reverse()];
  const whiskers = low && !isStacked && known.map((at) => `M${point(at, low[at])}L${point(at, high[at])}`);
  const trend = !low && known.length > MOST_UNSMOOTHED && smoothed(known.map((at) => drawn[at]));
  return [
    edge?.length > 0 && h(`path.${isStacked ? "area" : "band"}.tone-${tone}`, { d: `M${edge.join("L")}Z` }),
    whiskers && h(`path.whisker.tone-${tone}`, { d: whiskers.join("") }),
    !isStacked && h(`path.${trend ? "faint" : "line"}.tone-${tone}`, { d: line.join("") }),
    trend && h(`path.line.tone-${tone}`, { d: `M${trend.map((value, at) => point(known[at], value)).join("L")}` }),
    h(`path.dots.tone-${tone}`, { d: dots.join("") }),
  ];
}

/** Makes a figure's points readable by pointer and by arrow keys, and Enter or a click open one. */
export function cursor({ title, places, readout, href }) {
  const shown = () => Math.min(cursors.get(title) ?? Infinity, places.length - 1);
  const rule = () => h("div.rule", { hidden: !cursors.has(title), style: { left: `${places[shown()]}%` } });
  const text = () => h("div.readout", readout(shown()));
  const move = (event, at) => {
    if (at === undefined) cursors.delete(title);
    else cursors.set(title, Math.max(0, Math.min(at, places.length - 1)));
    const figure = event.currentTarget.closest("figure");
    morph(figure.querySelector(".rule"), rule());
    morph(figure.querySelector(".readout"), text());
  };
  const nearest = ({ currentTarget, clientX }) => {
    const box = currentTarget.getBoundingClientRect();
    const distance = (at) => Math.abs(places[at] - (100 * (clientX - box.left)) / box.width);
    return places.reduce((best, _, at) => (distance(at) < distance(best) ? at : best), 0);
  };
  const onkeydown = (event) => {
    const stride = event.shiftKey ? 10 : 1;
    const to = { ArrowLeft: shown() - stride, ArrowRight: shown() + stride, Home: 0, End: Infinity }[event.key];
    if (event.key === "Enter" && href) go(href(shown()));
    if (to === undefined || event.altKey) return;
    event.preventDefault();
    move(event, to);
  };
  const properties = {
    tabindex: 0,
    role: href ? "link" : "img",
    "aria-label": `${title}. The arrow keys read its points.`,
    onkeydown,
    onpointermove: (event) => move(event, nearest(event)),
    onpointerleave: move,
    onblur: move,
    onclick: href ? (event) => go(href(nearest(event))) : null,
  };
  return { properties, rule: rule(), readout: text() };
}

export function entry(tone, name, value) {
  return h("span.entry", h(`span.swatch.tone-${tone}`), name, " ", h("b", value));
}

/** A series has `values` and may have a `name`, a `tone`, and an interval in `low` and `high`. */
export function chart(spec) {
  const { title, xs, format = brief, note = (at) => `step ${xs[at]}`, isStacked } = spec;
  const series = isStacked ? stacked(spec.series) : spec.series;
  const x = xAxis(...(spec.domain ?? [xs[0], xs.at(-1)]), spec.clock);
  const y = yAxis(series.flatMap((each) => each.high ?? each.values), spec);
  const places = xs.map(x.at);
  const point = (at, value) => `${places[at].toFixed(2)} ${y.at(value).toFixed(2)}`;
  const faults = xs.flatMap((_, at) => (series.some((each) => typeof each.values[at] === "string") ? [at] : []));
  const value = (each, at) =>
    each.name ? entry(each.tone, each.name, format(each.values[at])) : h("strong", format(each.values[at]));
  const readout = (at) => [series.map((each) => value(each, at)), h("span.muted", note(at))];
  const pointer = cursor({ title, places, readout, href: spec.href });
  return h("figure.card.chart", { "data-key": title },
    h("figcaption.card-head", h("h2", title),
      faults.length > 0 && h("span.bad", `${faults.length} not finite`), !isStacked && pointer.readout),
    h("div.plot", pointer.properties,
      y.ticks.map((tick) => h("div.y-tick", { style: { top: `${y.at(tick)}%` } }, h("span", brief(tick)))),
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
        series.map((each) => paths(each, point, isStacked)),
        h("path.fault", { d: faults.map((at) => `M${places[at]} 0v100`).join("") })),
      pointer.rule, x.labels),
    isStacked && pointer.readout);
}
