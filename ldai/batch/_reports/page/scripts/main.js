// Renders the view that the URL selects, and handles keyboard shortcuts and links.

const clickElement = (id) => () => getElement(id).click();
const SHORTCUTS = {
  list: { "/": () => getElement("q").focus() },
  row: {
    j: clickElement("next-row"),
    k: clickElement("previous-row"),
    x: clickElement("select-row"),
  },
  label: {
    g: () => markActiveJudge("good"),
    b: () => markActiveJudge("bad"),
    n: () => getElement("label-editors").querySelector(".active input")?.focus(),
    u: clickElement("undo"),
    j: clickElement("skip"),
    k: clickElement("back"),
  },
};
let renderedView = null;

function renderPage() {
  const state = readState();
  const query = runQuery(state);
  const isLabelling = state.view === "label";
  getElement("report").hidden = isLabelling;
  getElement("labelling").hidden = !isLabelling;
  for (const link of document.querySelectorAll("nav a")) {
    link.href = buildHash({ view: link.dataset.view, id: "" });
    link.ariaCurrent = link.dataset.view === state.view ? "page" : null;
  }
  // The list must not scroll while one of its controls is in use.
  const isListFocused =
    state.view === "rows" && getElement("rows").contains(document.activeElement);
  renderList(state, query);
  if (state.view !== renderedView && !isListFocused) showView(state.view);
  renderedView = state.view;
  renderRowDialog(state, query);
}

/** Scroll to a view, and move the keyboard focus to its heading. */
function showView(view) {
  const headingIds = { rows: "rows-heading", label: "labelling-heading" };
  if (view === "label") buildQueue();
  if (view === "rows") getElement("rows").scrollIntoView();
  else scrollTo(0, 0);
  if (renderedView === null && !view) return;
  getElement(Object.hasOwn(headingIds, view) ? headingIds[view] : "verdict").focus({
    preventScroll: true,
  });
}

function handleHistoryChange() {
  renderPage();
  if (history.state) scrollTo(0, history.state.scrollY);
}

function handleKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const context = renderedView === "label" ? "label" : dialog.open ? "row" : "list";
  if (event.target.matches("input:not([type=checkbox]), select")) {
    if (
      context === "label" &&
      ["Enter", "Escape"].includes(event.key) &&
      event.target.matches("input")
    ) {
      getElement("label-editors").focus({ preventScroll: true });
    }
    return;
  }
  // A key that is held down must not mark rows that nobody has read.
  if (context === "label" && event.repeat) {
    if (event.key === "Enter") event.preventDefault();
    return;
  }
  // On a non-Latin layout, the physical key selects the shortcut.
  const isLatin = /^[ -~]$/.test(event.key);
  const key = (isLatin ? event.key : event.code.replace(/^Key/, "")).toLowerCase();
  if (!Object.hasOwn(SHORTCUTS[context], key)) return;
  event.preventDefault();
  SHORTCUTS[context][key]();
}

/** Follow a link within the page. The browser would ignore a link to the current URL. */
function handleClick(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const state = readState(link.getAttribute("href"));
  navigate(state);
  if (!state.id) showView(state.view);
}

history.scrollRestoration = "manual";
loadMarks();
initializeList();
initializeSelection();
initializeRowDialog();
initializeLabelling();
addEventListener("popstate", handleHistoryChange);
addEventListener("keydown", handleKeyDown);
addEventListener("click", handleClick);
renderPage();
setTimeout(buildSearchIndex);
