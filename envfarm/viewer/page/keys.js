// The keyboard. Most keys click whatever on the page claims them in `aria-keyshortcuts`.
import { h } from "./dom.js";
import { current, go, link } from "./route.js";

const HELP = [
  [["1", "…", "5"], "The tabs"],
  [["j", "k"], "The next or previous row, rollout or turn"],
  [["Enter"], "Open it"],
  [["/"], "Search the transcripts"],
  [["s"], "Stop the search, or go on"],
  [["g"], "This episode's group, side by side"],
  [["]", "["], "The next or previous page, or rollout of the group"],
  [["n", "p"], "The next or previous episode of the last list"],
  [["c"], "Copy the shell command"],
  [["←", "→"], "Move along a chart; with Shift, by ten"],
  [["o"], "The other run of a comparison"],
  [["t"], "Light or dark"],
  [["Esc"], "Leave a field, or close this"],
];

export function showHelp() {
  const dialog = h("dialog.card", { "aria-label": "Keys" },
    h("div.card-head", h("h2", "Keys"), h("button.button", { onclick: () => dialog.close() }, "Close")),
    h("dl", HELP.map(([keys, meaning]) => [h("dt", keys.map((key) => (key === "…" ? key : h("kbd", key)))), h("dd", meaning)])));
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

/** A stop whose `data-stop` is a URL takes the address with it. */
function step(by) {
  const stops = [...document.querySelectorAll("[data-stop]")];
  const here = document.activeElement.closest("tr, .rollout, [data-stop]:not(a)");
  const at = stops.findIndex((stop) => here?.contains(stop));
  const next = at < 0 ? stops.find((stop) => stop.getBoundingClientRect().top > 0) : stops[at + by];
  next?.focus();
  if (next?.dataset.stop) go(next.dataset.stop, { replace: true });
}

function search() {
  const focus = () => document.querySelector("input[name=text]")?.select();
  if (current().view === "episodes") return focus();
  addEventListener("drawn", focus, { once: true });
  go(link("episodes"));
}

function claimant(key) {
  const focused = document.activeElement;
  const nearby = { g: ["tr", "[data-group]"], c: [".turn", ".shell button"] }[key];
  const all = [...document.querySelectorAll("[aria-keyshortcuts]")];
  return (nearby && focused.closest(nearby[0])?.querySelector(nearby[1])) ?? all.find((each) => each.getAttribute("aria-keyshortcuts") === key);
}

export function onKey(event) {
  const { key, target } = event;
  // AltGr, which some layouts need for a bracket, may show as Ctrl and Alt together.
  if (event.metaKey || event.ctrlKey !== event.altKey || document.querySelector("dialog[open]")) return;
  if (target.matches("input, select")) {
    if (key === "Escape") target.blur();
    if (key === "Enter" && target.matches("input")) step(1);
    if (key === "Enter") event.preventDefault();
    return;
  }
  const claimed = claimant(key);
  const action = { j: () => step(1), k: () => step(-1), "/": search }[key] ?? (claimed && (() => claimed.click()));
  if (!action) return;
  event.preventDefault();
  action();
}
