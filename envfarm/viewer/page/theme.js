// The page follows the system's theme until the reader picks the other one.

const KEY = "envfarm-theme";
const root = document.documentElement;

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    // A browser may keep none for a file.
  }
}

export function restoreTheme() {
  withStorage((storage) => (root.dataset.theme = storage.getItem(KEY) ?? ""));
}

export function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  withStorage((storage) => storage.setItem(KEY, root.dataset.theme));
}
