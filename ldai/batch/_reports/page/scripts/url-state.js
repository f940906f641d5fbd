// The view's state is kept only in the URL fragment, so that links, reloads and Back all agree.

const FACET_NAMES = ["variation", "user", "session", "feedback"];
const FILTER_NAMES = ["q", "judge", "show", "group", ...FACET_NAMES, "from", "to"];
const STATE_NAMES = ["view", ...FILTER_NAMES, "sort", "page", "id"];

/** Parse a URL fragment. An absent value is "". */
function readState(hash = location.hash) {
  const parameters = new URLSearchParams(hash.slice(1));
  return Object.fromEntries(STATE_NAMES.map((name) => [name, parameters.get(name) ?? ""]));
}

/** Return the URL fragment of `state` with `changes` applied. */
function buildHash(changes, state = readState()) {
  const entries = Object.entries({ ...state, ...changes });
  return `#${new URLSearchParams(entries.filter(([, value]) => value !== ""))}`;
}

/** Apply `changes` and render. With `replace`, no history entry is added. */
function navigate(changes, { replace = false } = {}) {
  const url = new URL(buildHash(changes), location.href);
  if (url.href !== location.href) {
    if (!replace) history.replaceState({ scrollY }, ""); // Back restores this position.
    history[replace ? "replaceState" : "pushState"](null, "", url);
  }
  renderPage();
}
