// The first page: how the run is doing.
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { brief, clock, count, counted, fixed, percent, sum } from "./format.js";
import { link, taskLink } from "./route.js";
import { episodeTime, machines, pace, timeline } from "./timeline.js";
import { card, empty, meter, reward, table, tile } from "./widgets.js";

const interval = ({ low, high }) => `${fixed(low)} to ${fixed(high)}`;

export async function overview({ ask, state }) {
  const data = await ask("overview");
  const { curves, summary } = data;
  const isBare = summary && !state.episodes && !curves.step.length;
  return h("div.overview",
    summary ? tiles(data, state) : h("div.tiles", tile("Episodes", "…", "still being read")),
    isBare && empty(state.status === "running" ? "No episode has finished yet. They will appear here." : "This run recorded no episode."),
    h("div.grid", learning(data)),
    h("div.grid", timeline(data.timeline, summary?.training?.bottleneck), machines(data.timeline)),
    h("div.grid", pace(curves), summary && [episodeTime(summary.episode_seconds, state.episodes), histogram(data.rewards)]),
    summary && !isBare && h("div.grid.halves", errors(data), hardest(data.hardest)));
}

function tiles(data, state) {
  const { summary, curves, flagged } = data;
  const evaluation = summary.results.find((result) => result.phase === "eval");
  const heldout = summary.results.filter((result) => result.phase === "heldout" && !result.cut_short);
  const success = (result) => fixed(result.pass_at[1].value);
  const rewards = curves.reward_mean?.filter((value) => value !== null);
  const { error, truncated } = summary.episodes;
  const signs = sum(Object.values(flagged).map((each) => each.count));
  const steps = state.notes.config.train?.steps;
  return h("div.tiles",
    heldout.length > 0 && tile("Held-out success", success(heldout.at(-1)),
      heldout.length > 1 ? `from ${success(heldout[0])} at step ${heldout[0].step}` : interval(heldout[0].pass_at[1]),
      link("episodes", { phase: "heldout", step: heldout.at(-1).step })),
    rewards && tile("Reward", fixed(rewards.at(-1)), `step ${state.step}${steps ? ` of ${steps}` : ""}`, link("episodes", { phase: "train", step: state.step })),
    evaluation && [
      Object.entries(evaluation.pass_at).map(([k, rate]) => tile(k === "1" ? "Pass rate" : `pass@${k}`, fixed(rate.value), interval(rate))),
      tile("Mean reward", fixed(evaluation.reward_mean), counted(evaluation.groups, "task")),
    ],
    tile("Episodes", count(state.episodes), `${count(truncated)} truncated`, link("episodes")),
    tile("Errors", count(error), `${percent(error / (state.episodes || 1))} of episodes`, link("episodes", { status: "error" })),
    tile("Worth a look", count(signs + data.jump_count), `${counted(data.jump_count, "jump")}, ${data.has_flags ? counted(signs, "flag") : "flags not recorded"}`, link("attention")),
    elapsed(data));
}

function elapsed({ summary, timeline: moments }) {
  const seconds = Math.max(summary.seconds, moments.at(-1)?.to ?? 0);
  return seconds > 0 && tile("Time", clock(seconds), summary.resumes ? counted(summary.resumes, "resume") : "elapsed");
}

export function stepChart(title, steps, values, options = {}) {
  const href = (at) => link("episodes", { phase: "train", step: steps[at] });
  return values?.length > 0 && chart({ title, xs: steps, series: [{ values }], href, ...options });
}

function learning({ curves, lengths, summary }) {
  const hasTokens = lengths?.tokens.some(Boolean);
  const lengthNote = (at) => `${hasTokens ? `tokens, ${brief(lengths.turns[at])} turns` : "turns"} · step ${lengths.step[at]}`;
  return [
    stepChart("Reward", curves.step, curves.reward_mean, { isShare: true, format: fixed }),
    summary && heldOut(summary.results.filter((result) => result.phase === "heldout")),
    lengths && stepChart("Length", lengths.step, hasTokens ? lengths.tokens : lengths.turns, { note: lengthNote }),
    stepChart("Entropy", curves.step, curves.entropy),
    stepChart("Mismatch KL", curves.step, curves.mismatch_kl),
    stepChart("Staleness", curves.step, curves.staleness_max, { isWhole: true }),
  ];
}

function heldOut(results) {
  const rates = results.map((result) => result.pass_at[1]);
  const [values, low, high] = ["value", "low", "high"].map((key) => rates.map((rate) => rate[key]));
  return results.length > 0 && chart({
    title: "Held-out success",
    xs: results.map((result) => result.step ?? 0),
    series: [{ values, low, high, tone: 3 }],
    note: (at) => `${interval(rates[at])} · step ${results[at].step}${results[at].cut_short ? ", in part" : ""}`,
    href: (at) => link("episodes", { phase: "heldout", step: results[at].step }),
    format: fixed, isShare: true,
  });
}

function histogram(counts) {
  const most = Math.max(...counts);
  const bar = (amount, at) => {
    const range = at === 10 ? "1" : `${at / 10}..0.${at}999999`;
    const label = `${counted(amount, "episode")} with a reward ${at === 10 ? "of 1" : `from ${at / 10}`}`;
    return h("a", { href: amount ? link("episodes", { reward: range }) : null, title: label },
      h("span.muted", amount ? (amount < 1e4 ? amount : `${Math.round(amount / 1e3)}k`) : ""),
      h("span.column", { style: { height: `${(70 * amount) / most}%` } }),
      h("span.muted.foot", at / 10));
  };
  return most > 0 && card("Rewards", "all episodes", h("div.histogram", counts.map(bar)));
}

function errors({ causes, other_causes: others }) {
  const row = ({ key, count: amount, example, messages }) =>
    h("tr", { "data-key": key },
      h("td.wraps", h("a", { href: link("episodes", { cause: key }), "data-stop": true }, example || "unknown"),
        messages > 1 && h("span.muted", ` (one of ${count(messages)} variants)`)),
      h("td.number", meter(amount / causes[0].count), " ", count(amount)));
  return card("Errors by cause", others > 0 && `and ${counted(others, "rarer cause")}`,
    causes.length ? table(["Cause", "#Episodes"], causes.map(row)) : empty("No episode ended in an error."));
}

function hardest(tasks) {
  const row = (each) =>
    h("tr", { "data-key": each.task },
      h("td.name", h("a", { href: taskLink(each.task), "data-stop": true }, each.task)),
      h("td.number", count(each.episodes)), h("td", reward(each.reward)));
  return tasks.length > 0 && card("Hardest tasks", null, table(["Task", "#Episodes", "Mean reward"], tasks.map(row)));
}
