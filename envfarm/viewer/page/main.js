// Draws the view that the URL names, and again whenever the URL or the run changes.
import { attention } from "./attention.js";
import { compare } from "./compare.js";
import { details } from "./details.js";
import { h, morphChildren } from "./dom.js";
import { askReport } from "./embedded.js";
import { episode } from "./episode.js";
import { episodes } from "./episodes.js";
import { frame } from "./frame.js";
import { group } from "./group.js";
import { onKey } from "./keys.js";
import { overview } from "./overview.js";
import { arrive, leave } from "./place.js";
import { changed, current } from "./route.js";
import { endSearch } from "./search.js";
import { askServer } from "./served.js";
import { spelled } from "./text.js";
import { restoreTheme } from "./theme.js";
import { empty } from "./widgets.js";

const VIEWS = new Map(Object.entries({ "": overview, episodes, episode, group, attention, details, compare }));
const POLL_MS = 1000;
const BACKLOG_POLL_MS = 50;
// An update that is slow to make is asked for less often, to leave the CPU to the run.
const REST_FACTOR = 10;

const [header, main] = ["header", "main"].map((tag) => document.querySelector(tag));
const report = document.getElementById("report").textContent;
const source = report ? askReport(JSON.parse(report)) : askServer;

let states = null;
let isCutOff = false;
let drawn = {};
let drawing = null;
let isStale = false;

function context() {
  const route = current();
  const { run = "" } = route.query;
  const ask = (question, query) => source(question, { ...query, run });
  return { ...route, ask, states, isCutOff, state: states.at(run === "other" ? -1 : 0) };
}

function drawFrame() {
  const { id, view, state } = context();
  morphChildren(header, frame(context()));
  document.title = spelled([id || view, state.name, "envfarm"].filter(Boolean).join(" · "));
}

async function drawOnce() {
  const now = context();
  const { hash } = location;
  const view = JSON.stringify([now.view, now.id, now.query.run]);
  const content = `${changed({ turn: null })} ${now.state.rewrites}`;
  // A transcript never changes, and drawing it again would close what the reader has opened.
  const hasTurn = !now.query.turn || document.getElementById(`turn-${now.query.turn}`);
  const isSettled = content === drawn.content && hasTurn && main.querySelector("[data-settled]");
  if (!["episodes", "episode", "group"].includes(now.view)) endSearch();
  const make = VIEWS.get(now.view) ?? (async () => empty("There is no such view."));
  const element = isSettled ? null : await make(now).catch((error) => failure(error, hash));
  // What was typed meanwhile must not be overwritten.
  if (hash !== location.hash) return;
  if (hash !== drawn.hash && drawn.hash !== undefined) leave();
  if (element && view === drawn.view && !element.dataset.settled) morphChildren(main, [element]);
  else if (element) main.replaceChildren(element);
  drawFrame();
  if (hash !== drawn.hash) arrive(main, now.query, view !== drawn.view);
  drawn = { hash, view, content };
  main.dataset.drawn = hash;
  dispatchEvent(new Event("drawn"));
}

function failure(error, hash) {
  if (!(error instanceof TypeError && isCutOff)) console.error(error);
  return hash === drawn.hash ? null : h("p.notice.bad", `This view could not be loaded. ${error.message}`);
}

/** One at a time: however many are asked for meanwhile, one more follows. */
function draw() {
  isStale = true;
  drawing ??= (async () => {
    while (isStale) {
      isStale = false;
      await drawOnce();
    }
  })().finally(() => (drawing = null));
  return drawing;
}

async function follow() {
  const began = performance.now();
  const versions = () => String(states?.map((state) => state.version));
  const [before, wasCutOff] = [versions(), isCutOff];
  if (!states || !document.hidden) {
    const fresh = await source("state").catch(() => null);
    [states, isCutOff] = [fresh ?? states, !fresh];
  }
  if (states && (versions() !== before || (wasCutOff && !isCutOff))) await draw();
  else if (states) drawFrame();
  const isBehind = !isCutOff && states?.some((state) => state.share_read < 1);
  if (!report) setTimeout(follow, isBehind ? BACKLOG_POLL_MS : Math.max(POLL_MS, REST_FACTOR * (performance.now() - began)));
}

restoreTheme();
for (const name of ["hashchange", "redraw"]) addEventListener(name, () => states && draw());
addEventListener("keydown", onKey);
follow();
