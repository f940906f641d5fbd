// The list of rows, and its filters.

const PAGE_SIZE = 50;
const SEARCH_DEBOUNCE_MS = 150;
const MAX_SUGGESTIONS = 200;

const getPageCount = (query) => Math.max(1, Math.ceil(query.items.length / PAGE_SIZE));
const getPage = (state, query) =>
  Math.min(Math.max(parseInt(state.page) || 1, 1), getPageCount(query));

function renderList(state, query) {
  const { items } = query;
  const page = getPage(state, query);
  const start = (page - 1) * PAGE_SIZE;
  const pageItems = items.slice(start, start + PAGE_SIZE);
  const range = items.length > PAGE_SIZE ? `${start + 1} to ${start + pageItems.length} of ` : "";
  const focusedId =
    getElement("list").contains(document.activeElement) && document.activeElement.id;
  renderFilters(state, query);
  renderSelection(query);
  setChildren(
    getElement("count"),
    items.length ? range + formatCount(items.length, "row") : "No row matches.",
  );
  setChildren(
    getElement("list"),
    pageItems.map((item) => renderListItem(item, query.terms, state)),
  );
  if (focusedId) getElement(focusedId)?.focus({ preventScroll: true });
  setChildren(getElement("judge-name"), query.seriesIndex >= 0 && `· ${state.judge}`);
  getElement("clear-filters").hidden = !FILTER_NAMES.some((name) => state[name]);
  getElement("missing-row").hidden = !state.id || rowsByKey.has(state.id);
  getElement("pages").hidden = items.length <= PAGE_SIZE;
  setEnabled("previous-page", page > 1);
  setEnabled("next-page", page < getPageCount(query));
}

function renderFilters(state, query) {
  const filters = Object.entries(FILTERS)
    .filter(([value, { test }]) => value === query.show || query.judged.some(test))
    .map(([value, { name, test }]) => [
      value,
      `${name} (${formatNumber(query.matching.filter(test).length)})`,
    ]);
  setOptions("show", filters, query.show);
  setOptions(
    "sort",
    query.sorts.map((value) => [value, SORTS[value].name]),
    query.sort,
  );
  const values = { ...state, judge: query.seriesIndex < 0 ? "" : state.judge, group: query.group };
  for (const name of FILTER_NAMES.filter((name) => name !== "show")) {
    // Assigning an equal value would move the caret.
    if (getElement(name).value !== values[name]) getElement(name).value = values[name];
  }
}

function renderListItem(item, terms, state) {
  const { row } = item;
  const { conversation, prompt } = getSample(row.responses.at(-1));
  const outputs = row.responses.map((response) => getMessageText(getSample(response).response));
  const differenceOffset = outputs.length > 1 ? findFirstDifference(outputs[0], outputs.at(-1)) : 0;
  const answers = row.responses.map((response, index) =>
    el(
      "p.answer",
      row.responses.length > 1 && el("span.side", getResponseName(response)),
      response.hash ? renderExcerpt(outputs[index], terms, differenceOffset) : "(no response)",
    ),
  );
  const { variation, user, feedback } = row.facets ?? {};
  const details = [...new Set([row.group, variation, user, feedback && `${feedback} feedback`])];
  const question = getMessageText(conversation.at(-1) ?? prompt.at(-1));
  const link = el(
    "a",
    { href: buildHash({ view: "rows", id: row.key }, state), id: `open-${row.number}` },
    el(
      "div.name",
      el("b", renderExcerpt(getRowTitle(row), terms)),
      details.map((text) => text && el("span", text)),
    ),
    el("div.texts", el("p.question", renderExcerpt(question, terms)), el("div.answers", answers)),
    el("div.scores", renderScoreLines(item)),
  );
  const checkbox = el("input", {
    type: "checkbox",
    id: `select-${row.number}`,
    checked: selectedRows.has(row),
    ariaLabel: `Select ${getRowTitle(row)}`,
    onchange: () => setSelected([row], checkbox.checked),
  });
  return el("li", el("label", checkbox), link);
}

/** Return the offset at which two texts first differ, or 0 if they are equal. */
function findFirstDifference(a, b) {
  let offset = 0;
  while (a !== b && a[offset] === b[offset]) offset++;
  return offset;
}

/** Render a line for each comparison, and for each result that no comparison shows. */
function renderScoreLines({ results, changes }) {
  const compared = changes.map(({ change }) => data.changes[change]);
  const isCompared = ({ series }) =>
    compared.some((c) => c.series === series || c.oldSeries === series);
  const bySeries = Map.groupBy(
    results.filter((r) => !isCompared(r) || getErrorCauses(r).length),
    getSeries,
  );
  const lines = [...bySeries].map(([series, trials]) => {
    const repeatErrors = trials.flatMap(({ repeats }) => repeats.filter((repeat) => repeat.error));
    const badges = [...trials, ...repeatErrors].map(renderScoreBadge);
    return el(
      "p",
      renderSeriesName(series),
      el("span.badges", badges, renderLabelBadge(trials[0])),
    );
  });
  return [changes.map(renderChangeLine), lines];
}

function renderSeriesName({ name, lowerIsBetter }) {
  return el("span.judge", name, lowerIsBetter && el("span.lower", " (lower is better)"));
}

function renderScoreBadge(result) {
  if (result.notApplicable) return el("span.badge", "not applicable");
  if (result.error) return el("span.badge.error", `error: ${result.error}`);
  const verdict = result.passed ? "pass" : "fail";
  return el(`span.badge.${verdict}`, el("b", result.text), ` ${verdict}`);
}

function renderLabelBadge({ label, isGood, labels }) {
  if (label == null) return labels.length > 0 && el("span.badge", "labels split");
  const rating = label > 0 && label < 1 && ` (${Math.floor(label * 100 + 1e-9) / 100})`;
  return el("span.badge", `labelled ${isGood ? "good" : "bad"}`, rating);
}

function renderChangeLine({ change, gain, old: oldScore, new: newScore }) {
  const { name, series } = data.changes[change];
  const direction = gain < 0 ? "worse" : gain > 0 ? "better" : "same";
  const badge = el(`span.badge.${direction}`, `${oldScore} → `, el("b", newScore), ` ${direction}`);
  return el("p", renderSeriesName({ ...data.series[series], name }), badge);
}

function changePage(step) {
  const state = readState();
  const query = runQuery(state);
  const page = getPage(state, query) + step;
  if (page < 1 || page > getPageCount(query)) return;
  navigate({ view: "rows", page: page > 1 ? page : "" });
  getElement("rows").scrollIntoView();
  getElement("list").querySelector("a").focus({ preventScroll: true });
}

/** Fill in the options that do not depend on the query, and hide the filters that have none. */
function initializeFilterOptions() {
  const series = data.series.map(({ name, lowerIsBetter }) => [
    name,
    name + (lowerIsBetter ? " (lower is better)" : ""),
  ]);
  setOptions("judge", [["", "All judges"], ...series], "");
  for (const name of ["group", ...FACET_NAMES]) {
    const values = new Set(
      data.rows.flatMap((row) => (name === "group" ? row.group : row.facets?.[name]) ?? []),
    );
    const options = [...values].sort().map((value) => [value, value]);
    const control = getElement(name);
    control.closest("label").hidden = !values.size;
    if (control.list)
      setChildren(
        control.list,
        options.slice(0, MAX_SUGGESTIONS).map(([value]) => new Option(value)),
      );
    else setOptions(name, [["", "All"], ...options], "");
  }
  getElement("live-filters").hidden = !data.rows.some((row) => row.time != null);
}

function initializeList() {
  initializeFilterOptions();
  for (const name of [...FILTER_NAMES, "sort"].filter((name) => name !== "q")) {
    getElement(name).onchange = ({ target }) =>
      navigate({ view: "rows", [name]: target.value, page: "" });
  }
  let timer;
  getElement("q").oninput = ({ target }) => {
    const q = target.value;
    // One search adds one history entry, however many keystrokes it took.
    const search = () =>
      navigate({ view: "rows", q, page: "" }, { replace: Boolean(q && readState().q) });
    clearTimeout(timer);
    timer = setTimeout(search, SEARCH_DEBOUNCE_MS);
  };
  getElement("previous-page").onclick = () => changePage(-1);
  getElement("next-page").onclick = () => changePage(1);
}
