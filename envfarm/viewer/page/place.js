// Where the reader was in each entry of the history, which a browser loses when views load late.

const places = new Map();
let shown = null;

history.scrollRestoration = "manual";

export function leave() {
  places.set(shown, { top: scrollY, href: document.activeElement.closest("main a")?.getAttribute("href") });
}

/** `isNewView` is false when only a filter, a page or a turn has changed. */
export function arrive(main, { turn, page }, isNewView) {
  if (!history.state) history.replaceState({ entry: Math.random() }, "");
  const [left, place] = [places.get(shown), history.state.entry !== shown && places.get(history.state.entry)];
  shown = history.state.entry;
  main.querySelector(".turn.current")?.classList.remove("current");
  const target = document.getElementById(`turn-${turn}`);
  target?.classList.add("current");
  if (target) {
    target.focus({ preventScroll: true });
    target.scrollIntoView({ block: isNewView || target.offsetHeight > innerHeight / 2 ? "start" : "nearest" });
  } else if (place) {
    scrollTo(0, place.top);
    const links = [...main.querySelectorAll("a")];
    links.find((each) => place.href && each.getAttribute("href") === place.href)?.focus({ preventScroll: true });
  } else if (isNewView || page) {
    scrollTo(0, 0);
    if (isNewView && left) main.focus({ preventScroll: true });
    if (isNewView) main.querySelector("mark")?.scrollIntoView({ block: "center" });
  }
}
