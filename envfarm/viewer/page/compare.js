// Two runs, task by task.
import { h } from "./dom.js";
import { count, counted, fixed, signed, sum } from "./format.js";
import { advantage, gap } from "./group.js";
import { taskLink } from "./route.js";
import { card, empty, folded, pageStart, pager, reward, table, tile } from "./widgets.js";

const PAIRS = 100;
const MOST_UNPAIRED = 500;

function described({ phase, step }) {
  return { eval: "its evaluation", train: "each task's last step", heldout: `held-out, step ${step}` }[phase];
}

/** A stretch of the scale from −1 to 1, with its zero. */
function span(from, to, tone, dot) {
  const place = (value) => `${50 + 50 * value}%`;
  return h("span.scale", { "aria-hidden": "true" },
    h(`span.stretch.${tone}`, { style: { left: place(Math.min(from, to)), width: `${50 * Math.abs(to - from)}%` } }),
    dot !== undefined && h("span.dot", { style: { left: place(dot) } }));
}

function conclusion({ value, low, high }, [ours, theirs]) {
  const words = low > 0 ? `${ours} scores higher.` : high < 0 ? `${theirs} scores higher.` : "The interval holds 0, so these tasks do not tell the runs apart.";
  return card("Paired difference", "mean over tasks, with a 95% interval",
    h("div.conclusion", h("p", h("strong", signed(value)), ` ${signed(low)} to ${signed(high)}. `, words),
      span(low, high, "interval", value),
      h("div.ends.muted", h("span", `−1: ${theirs} higher`), h("span", `${ours} higher: +1`))));
}

export async function compare({ ask, states }) {
  const found = await ask("comparison");
  if (!found) return empty("To compare two runs, start the viewer with ", h("code", "--compare OTHER"), ".");
  if (states.some((state) => state.share_read < 1)) return empty("The episodes are still being read.");
  const { pairs, basis, other_basis: otherBasis } = found;
  const names = states.map((state, at) => (states[0].name === states[1].name ? `${state.name} (${at + 1})` : state.name));
  const sides = [{ ...basis, run: null }, { ...otherBasis, run: "other" }];
  const mean = (key) => fixed(pairs.length ? sum(pairs.map((pair) => pair[key])) / pairs.length : null);
  const over = (side) => `${counted(pairs.length, "paired task")}; ${described(side)}`;
  const amount = (sign) => count(pairs.filter((pair) => Math.sign(gap(pair.reward, pair.other_reward)) === sign).length);
  const row = (pair) => {
    const change = gap(pair.reward, pair.other_reward);
    const cell = (value, episodes, side) =>
      h("td", reward(value), " ", h("a", { href: taskLink(pair.task, sides[side]), "data-stop": !side }, counted(episodes, "episode")));
    return h("tr", { "data-key": pair.task },
      h("td.name", pair.is_changed && h("span.tag.warn", "task changed"), pair.task),
      cell(pair.reward, pair.episodes, 0), cell(pair.other_reward, pair.other_episodes, 1),
      h("td.number", advantage(change)), h("td", span(0, change, change > 0 ? "good" : "bad")));
  };
  const unpaired = (tasks, side) => tasks.length > 0 && folded(`${counted(tasks.length, "task")} scored only in ${names[side]}`, false,
    h("div.facts", tasks.slice(0, MOST_UNPAIRED).map((task) => h("a", { href: taskLink(task, sides[side]) }, task)), tasks.length > MOST_UNPAIRED && "…"));
  const start = pageStart(PAIRS, pairs.length);
  return h("div.stack",
    h("div.tiles",
      tile(names[0], mean("reward"), over(basis)), tile(`against ${names[1]}`, mean("other_reward"), over(otherBasis)),
      tile("Higher", amount(1), "tasks"), tile("Lower", amount(-1), "tasks"), tile("The same", amount(0), "tasks")),
    found.difference && conclusion(found.difference, names),
    card("Task by task", "the largest difference first",
      pairs.length
        ? table(["Task", h("th", names[0]), h("th", names[1]), "#Difference", "From −1 to 1"], pairs.slice(start, start + PAIRS).map(row))
        : empty("The runs scored no task in common."),
      pager(start, PAIRS, pairs.length), unpaired(found.only_here, 0), unpaired(found.only_there, 1)));
}
