// A group's rollouts side by side, the best first.
import { diff } from "./diff.js";
import { h } from "./dom.js";
import { counted, fixed, signed, sum } from "./format.js";
import { grades } from "./grades.js";
import { link, taskLink } from "./route.js";
import { outcome, stepName, trail } from "./rows.js";
import { prompt, turns } from "./turns.js";
import { card, empty, flags, pageStart, pager } from "./widgets.js";

const COLUMNS = 8;
const NOISE = 1e-9;

/** Means that are equal but for rounding differ by 0. */
export const gap = (value, other) => (Math.abs(value - other) > NOISE ? value - other : 0);

/** The rows in order of training reward, each with its `advantage` as GRPO computes it. */
export function ranked(rows, config) {
  const worth = (row) => (row.reward === null ? null : Number(row.training_reward ?? row.reward));
  const rewards = rows.map(worth).filter((value) => value !== null);
  const mean = sum(rewards) / rewards.length;
  const isFlat = Math.max(...rewards) - Math.min(...rewards) <= NOISE;
  const deviation = Math.hypot(...rewards.map((value) => value - mean)) / Math.sqrt(rewards.length - 1);
  const scale = config.train?.scale_by_deviation ? deviation : 1;
  const advantage = (row) => (row.reward === null ? null : isFlat ? 0 : gap(worth(row), mean) / scale);
  const all = rows.map((row) => ({ ...row, advantage: advantage(row) }));
  return all.sort((a, b) => (b.advantage ?? -1e9) - (a.advantage ?? -1e9) || (a.id < b.id ? -1 : 1));
}

export function advantage(value) {
  return h(value > 0 ? "b.good" : value < 0 ? "b.bad" : "b", signed(value));
}

function column(episode, row, text) {
  const href = link("episode", { text }, row.id);
  trail.push({ id: row.id, href });
  return h("article.card.rollout",
    h("div.rollout-head",
      h("a.mono", { href, "data-stop": true }, row.id),
      h("div.facts", h("strong", fixed(row.reward)), h("span", "advantage ", advantage(row.advantage)), outcome(row)),
      h("div.facts.muted", `${counted(row.turns, "turn")}, ${counted(row.sampled_tokens, "token")}`, flags(row))),
    h("div", h("h3", "Grades"), grades(episode, { isBrief: true })),
    h("div", !episode.missing && [h("h3", "Diff"), diff(episode.diff)]),
    h("div", h("h3", "Turns"), episode.missing ? empty(episode.missing) : turns(episode, { most: 30 })));
}

export async function group({ ask, state, id, query }) {
  const rows = ranked(await ask("group", { id }), state.notes.config);
  if (!rows.length) return empty(`There is no group ${id} in this ${state.is_report ? "report" : "run"}.`);
  const start = pageStart(COLUMNS, rows.length);
  const shown = rows.slice(start, start + COLUMNS);
  const episodes = await Promise.all(shown.map(async (row) => (await ask("episode", { id: row.id })) ?? { row, missing: "It was withdrawn." }));
  const [whole, scored] = [episodes.find((each) => !each.missing), rows.filter((row) => row.reward !== null)];
  trail.length = 0;
  return h("div.group", { "data-settled": true },
    h("div.title",
      h("h1", h("a.plain", { href: taskLink(rows[0].task) }, rows[0].task)),
      h("div.facts.muted", h("span.mono", id), h("span", stepName(rows[0])), h("span", counted(rows.length, "rollout")),
        scored.length > 0 && h("span", "mean reward ", h("b", fixed(sum(scored.map((row) => row.reward)) / scored.length))),
        rows.length > 1 && scored.every((row) => !row.advantage) && h("span.tag", "flat: no advantage")),
      pager(start, COLUMNS, rows.length)),
    whole && card("Prompt", null, prompt(whole)),
    h("div.rollouts", { tabindex: 0, role: "group", "aria-label": "Rollouts" }, episodes.map((each, at) => column(each, shown[at], query.text))));
}
