// The URL's fragment is the whole state of a view: `#/episodes?task=a&page=2`, `#/episode/ID?turn=3`.

export function current() {
  const [, view = "", name = "", query = ""] = location.hash.match(/^#\/([^/?]*)\/?([^?]*)\??(.*)/) ?? [];
  const id = new URLSearchParams(`id=${name}`).get("id");
  return { view, id, query: Object.fromEntries(new URLSearchParams(query)) };
}

/** It stays within the run that is shown, unless `query.run` says otherwise. */
export function link(view, query = {}, id = "") {
  const given = Object.entries({ run: current().query.run, ...query });
  const search = new URLSearchParams(given.filter(([, value]) => value != null && value !== ""));
  const name = id && `/${encodeURIComponent(id.toWellFormed())}`;
  return `#/${view}${name}${search.size ? `?${search}` : ""}`;
}

/** The same view, with some of its query changed. */
export function changed(changes) {
  const { view, id, query } = current();
  return link(view, { ...query, ...changes }, id);
}

/** A URL cannot hold a lone surrogate, so a wildcard stands for it. */
export function taskLink(task, query = {}) {
  return link("episodes", { task: task.replace(/\p{Cs}/gu, "?"), ...query });
}

export function go(href, { replace = false } = {}) {
  if (href === location.hash) return;
  if (replace) history.replaceState(history.state, "", href);
  else history.pushState(null, "", href);
  redraw();
}

export function redraw() {
  dispatchEvent(new Event("redraw"));
}
