// The filters of `runs/selection.py` and the orders of `listing.py`, for rows that the page holds.
import { sum } from "./format.js";

export const PAGE = 100;
export const CHOICES = {
  phase: ["eval", "train", "heldout"],
  status: ["finished", "truncated", "error"],
  flag: ["disagreement", "protected"],
};

export class Refusal extends Error {}

const NUMBER = /^\s*[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?\s*$/i;

export function admitter(query) {
  const task = glob(query.task?.trim());
  const [step, reward] = ["step", "reward"].map((name) => range(name, query[name]?.trim()));
  const [phase, status, flag] = Object.keys(CHOICES).map((name) => oneOf(name, query[name]));
  return (row) =>
    task(row.task) && step(row.step) && reward(row.reward) &&
    phase([row.phase]) && status([row.status]) && flag(row.flags) &&
    (!query.cause || row.cause === query.cause);
}

function oneOf(name, typed = "") {
  const words = typed.toLowerCase().split(/[\s,]+/).filter(Boolean);
  const unknown = words.find((word) => !CHOICES[name].includes(word));
  if (unknown) throw new Refusal(`${name}: there is no '${unknown}'`);
  return (values) => !words.length || values.some((value) => words.includes(value));
}

function range(name, typed) {
  if (!typed) return () => true;
  const number = (text) => {
    if (NUMBER.test(text)) return Number(text);
    throw new Refusal(`${name}: should be a number, LOW..HIGH, or a bound such as <1 or >=1 (got '${typed}')`);
  };
  const ends = typed.match(/^(.*?)\.\.(.*)$/);
  if (ends) {
    const [low, high] = [ends[1] ? number(ends[1]) : -Infinity, ends[2] ? number(ends[2]) : Infinity];
    if (low > high) throw new Refusal(`${name}: '${typed}' ends before it starts`);
    return (value) => value !== null && low <= value && value <= high;
  }
  const [, sign, rest] = typed.match(/^([<>=]=?|)(.*)$/s);
  const bound = number(rest);
  const signOf = (value) => (value < bound ? "<" : value > bound ? ">" : "=");
  return (value) => value !== null && (sign || "=").includes(signOf(value));
}

function glob(pattern) {
  if (!pattern) return () => true;
  const source = (token) => {
    if (token === "?") return ".";
    if (token.length <= 2) return `\\u{${token.codePointAt(0).toString(16)}}`;
    return `[${token.slice(1, -1).replace(/[\\\]^]/g, "\\$&").replace(/^!/, "^")}]`;
  };
  const pieces = [""];
  for (const token of pattern.match(/\[!?\]?[^\]]*\](?<!\[!?\])|./gsu)) {
    if (token === "*") pieces.push("");
    else pieces[pieces.length - 1] += source(token);
  }
  // A lookahead never gives back what it took, so many stars cannot make this slow.
  const middle = pieces.slice(1, -1).map((piece, at) => `(?=(.*?${piece}))\\${at + 1}`);
  const last = pieces.length > 1 ? `.*${pieces.at(-1)}` : "";
  try {
    const expression = new RegExp(`^${pieces[0]}${middle.join("")}${last}$`, "su");
    return (task) => task === pattern || expression.test(task);
  } catch {
    return (task) => task === pattern;
  }
}

export function pageOf(rows, { sort = "", offset = 0 }) {
  const start = Math.min(offset, Math.floor(Math.max(0, rows.length - 1) / PAGE) * PAGE);
  return { total: rows.length, offset: start, rows: sorted(rows, sort).slice(start, start + PAGE) };
}

function sorted(rows, order) {
  if (order === "-order") return rows.toReversed();
  const name = order.replace(/^-/, "");
  if (!["task", "step", "reward", "turns", "sampled_tokens", "seconds"].includes(name)) return rows;
  const key = (row) => (name === "seconds" ? sum(Object.values(row.seconds)) : row[name]);
  const sign = name === order ? 1 : -1;
  const known = rows.filter((row) => key(row) !== null);
  known.sort((a, b) => sign * ((key(a) > key(b)) - (key(a) < key(b))));
  return known.concat(rows.filter((row) => key(row) === null));
}
