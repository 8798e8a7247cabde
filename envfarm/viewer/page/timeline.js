// Where a run's time goes, and how many VMs it has.
import { chart, cursor, entry, xAxis } from "./chart.js";
import { h } from "./dom.js";
import { brief, clock, count, percent, seconds, sum } from "./format.js";
import { link } from "./route.js";
import { card, meter } from "./widgets.js";

const TONES = { sampler: 1, farm: 2, graders: 3, trainer: 4 };

/** Neighbouring moments with the same stages, as one. */
function spells(moments) {
  const found = [];
  for (const { from, to, stages } of moments) {
    const name = stages.at(-1) ?? "";
    if (found.at(-1)?.name === name) found.at(-1).to = to;
    else found.push({ name, from, to });
  }
  return found.filter((spell) => spell.name);
}

export function timeline(moments, bottleneck) {
  if (!moments.length) return null;
  const title = "Where the time goes";
  const x = xAxis(moments[0].from, moments.at(-1).to, clock);
  const stages = Object.keys(TONES).filter((stage) => moments.some((moment) => moment.busy[stage]));
  const spell = ({ name, from, to }) =>
    h("span.spell", { title: `${name}: ${clock(to - from)}`, style: { left: `${x.at(from)}%`, width: `${x.at(to) - x.at(from)}%` } }, name);
  const lane = (stage) => {
    const top = (moment) => `H${x.at(moment.from)}V${100 - 100 * (Number(moment.busy[stage]) || 0)}H${x.at(moment.to)}`;
    return h("div.lane", h("span.lane-name", stage),
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
        h(`path.area.tone-${TONES[stage]}`, { d: `M0 100${moments.map(top).join("")}V100Z` })));
  };
  const readout = (at) => {
    const { busy, jobs, to, stages: names } = moments[at];
    const load = (stage) => [percent(busy[stage]), jobs[stage] >= 1.5 && h("span.muted", ` ×${count(jobs[stage])}`)];
    return [stages.map((stage) => entry(TONES[stage], stage, load(stage))), h("span.muted", [clock(to), ...names].join(" · "))];
  };
  const pointer = cursor({ title, places: moments.map(({ from, to }) => x.at((from + to) / 2)), readout });
  return h("figure.card.chart.wide", { "data-key": title },
    h("figcaption.card-head", h("h2", title),
      h("span.muted", "share of time with work", bottleneck && ` · bottleneck: ${bottleneck}`)),
    h("div.plot.lanes", pointer.properties,
      h("div.lane.spells", spells(moments).map(spell)), stages.map(lane), pointer.rule, x.labels),
    pointer.readout);
}

export function machines(moments) {
  if (!moments.length) return null;
  const kinds = ["running", "parked", "hibernated", "spare"].map((name, at) => (
    { name, tone: at + 1, values: moments.map((moment) => moment[name]) }));
  return chart({
    title: "VMs",
    xs: moments.map((moment) => moment.to),
    domain: [moments[0].from, moments.at(-1).to],
    series: kinds.filter((kind, at) => at < 2 || kind.values.some(Boolean)),
    note: (at) => `${count(moments[at].memory_mib)} MiB at ${clock(moments[at].to)}`,
    clock, isStacked: true, isWhole: true,
  });
}

export function pace(curves) {
  const parts = [["wait", "waiting", 2], ["train", "training", 4], ["swap", "swapping", 1]];
  const series = parts.map(([key, name, tone]) => ({ name, tone, values: curves[`${key}_seconds`] }));
  return series.some((each) => each.values) && chart({
    title: "The trainer's seconds",
    xs: curves.step,
    series: series.filter((each) => each.values),
    format: brief,
    href: (at) => link("episodes", { phase: "train", step: curves.step[at], sort: "-seconds" }),
    isStacked: true,
  });
}

export function episodeTime(spent, episodes) {
  const total = sum(Object.values(spent));
  const part = ([stage, value]) => [h("span", stage), meter(value / total), h("span.number", seconds(value / episodes))];
  return total > 0 && card("An episode's time", "mean, waits included", h("div.bars", Object.entries(spent).map(part)));
}
