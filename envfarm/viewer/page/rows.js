// A table of episodes.
import { h } from "./dom.js";
import { count, fixed, seconds, sum } from "./format.js";
import { changed, current, link, taskLink } from "./route.js";
import { flags, reward, status, table } from "./widgets.js";

/** The links of the list that was shown last, so that a transcript can lead to the next in it. */
export const trail = [];

export function outcome(row) {
  return status(row.status, row.status === "truncated" && row.stop ? row.stop.replace("_", " ") : row.status);
}

export function stepName(row) {
  return row.step === null ? row.phase : `${row.phase === "heldout" ? "held-out" : "step"} ${row.step}`;
}

function sortable(label, name, kind = "th") {
  const order = current().query.sort ?? "order";
  const direction = { [name]: "ascending", [`-${name}`]: "descending" }[order];
  const next = direction === "ascending" ? `-${name}` : name;
  return h(kind, { "aria-sort": direction }, h("a", { href: changed({ sort: next === "order" ? null : next, page: null }) }, label));
}

export function episodeTable(rows, { canSort = false } = {}) {
  const heading = canSort ? sortable : (label, _, kind = "th") => h(kind, label);
  const hasSteps = rows.some((row) => row.step !== null);
  const { text } = current().query;
  const line = (row, at) => {
    const href = link("episode", { text }, row.id);
    const scores = Object.entries(row.scores).map(([name, value]) => h("span.score", name, " ", h("b", fixed(value))));
    trail.push({ id: row.id, href });
    return h(rows[at - 1]?.group === row.group ? "tr.same-group" : "tr", { "data-key": row.id },
      h("td.name.mono", h("a", { href, "data-stop": true }, row.id)),
      h("td", reward(row.reward)),
      h("td.name", h("a.plain", { href: taskLink(row.task), title: row.task, tabindex: -1 }, row.task)),
      hasSteps && h("td.muted", stepName(row)),
      h("td", outcome(row)),
      h("td.notes", { title: row.error }, flags(row), row.error ?? scores),
      h("td.number", count(row.turns)),
      h("td.number", count(row.sampled_tokens)),
      h("td.number", seconds(sum(Object.values(row.seconds)))),
      h("td", h("a", { href: link("group", { text }, row.group), "data-group": true }, "side by side")));
  };
  return table([
    heading("Episode", "order"), heading("Reward", "reward"), heading("Task", "task"), ...(hasSteps ? [heading("Step", "step")] : []),
    "Status", "Scores", heading("Turns", "turns", "th.number"),
    heading("Tokens", "sampled_tokens", "th.number"), heading("Time", "seconds", "th.number"), "Group",
  ], rows.map(line));
}
