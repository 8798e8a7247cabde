// The one search for text that is under way. It asks for a slice at a time, so it can stop at any.
import { redraw } from "./route.js";

export const MOST_MATCHES = 20000;

let active = null;

export function endSearch() {
  active = null;
}

export function pauseSearch(isPaused) {
  active.isPaused = isPaused;
  redraw();
}

/** The search for these filters so far. It goes on in the background, into new episodes too. */
export async function searchFor(ask, filters, state) {
  const key = JSON.stringify([filters, state.rewrites]);
  if (active?.key !== key) {
    const fresh = (active = { key, rows: [], cursor: 0, of: 0, isBusy: true });
    await advance(fresh, ask, filters);
    goOn(fresh, ask, filters);
    return fresh;
  }
  if (!state.is_report) active.of = Math.max(active.of, state.episodes);
  if (!active.isBusy) goOn(active, ask, filters);
  return active;
}

async function advance(search, ask, filters) {
  const lost = (error) => ({ refused: error.message });
  const { rows = [], ...progress } = await ask("search", { ...filters, cursor: search.cursor }).catch(lost);
  Object.assign(search, progress).rows.push(...rows);
}

function hasWork(search) {
  const isWanted = search === active && !search.isPaused && !search.refused;
  return isWanted && search.cursor < search.of && search.rows.length < MOST_MATCHES;
}

async function goOn(search, ask, filters) {
  search.isBusy = true;
  while (hasWork(search)) {
    // Lets keys and clicks through, which a report's answers would not.
    await new Promise((resolve) => setTimeout(resolve));
    await advance(search, ask, filters);
    if (search === active) redraw();
  }
  search.isBusy = false;
}
