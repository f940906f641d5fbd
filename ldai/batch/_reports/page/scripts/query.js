// Filters, searches and sorts the rows. Predicates and sort keys take the result of `buildItem`.

const isScored = (result) => result.score != null;
const getErrorCauses = (result) => [result, ...result.repeats].flatMap(({ error }) => error ?? []);
const getOrientedScore = (result) =>
  getSeries(result).lowerIsBetter ? 1 - result.score : result.score;
const haveOppositeVerdicts = (a, b) => isScored(a) && isScored(b) && a.passed !== b.passed;
const findMinimum = (numbers) => (numbers.length ? Math.min(...numbers) : null);
const negate = (number) => (number == null ? null : -number);

const ERROR_FILTERS = data.rows
  .flatMap((row) => getCurrentResponses(row).flatMap((response) => response.results))
  .flatMap(getErrorCauses)
  .map((cause) => [
    `error:${cause}`,
    {
      name: `Errors: ${cause}`,
      test: ({ results }) => results.some((result) => getErrorCauses(result).includes(cause)),
    },
  ]);

const FILTERS = {
  "": { name: "All rows", test: () => true },
  worse: { name: "Got worse", test: ({ changes }) => changes.some((change) => change.gain < 0) },
  better: {
    name: "Got better",
    sort: "gain",
    test: ({ changes }) => changes.some((change) => change.gain > 0),
  },
  failed: { name: "Failed", test: ({ current }) => current.some((r) => r.passed === false) },
  passed: {
    name: "Passed",
    test: ({ current }) =>
      current.some(isScored) && current.every((r) => r.passed || r.notApplicable),
  },
  errors: { name: "Errors", test: ({ results }) => results.some((r) => getErrorCauses(r).length) },
  ...Object.fromEntries(ERROR_FILTERS),
  "not-applicable": {
    name: "Not applicable",
    test: ({ results }) => results.some((r) => r.notApplicable),
  },
  "wrongly-passed": {
    name: "Passed, but labelled bad",
    sort: "label",
    test: ({ current }) => current.some((r) => r.passed && r.isGood === false),
  },
  "wrongly-failed": {
    name: "Failed, but labelled good",
    sort: "label",
    test: ({ current }) => current.some((r) => r.passed === false && r.isGood),
  },
  annotators: { name: "Annotators disagree", test: doAnnotatorsDisagree },
  marked: {
    name: "Marked in this browser",
    test: ({ row }) => row.responses.some((response) => getResponseMarks(response).length),
  },
  models: { name: "Models disagree", test: doModelsDisagree },
  flipped: {
    name: "Verdict flipped",
    test: ({ results }) =>
      results.some((r) => r.repeats.some((repeat) => haveOppositeVerdicts(r, repeat))),
  },
  selected: { name: "Selected", test: ({ row }) => selectedRows.has(row) },
};

// Ascending by key. A row with no key comes last.
const SORTS = {
  drop: {
    name: "Largest drop first",
    getKey: ({ changes }) => findMinimum(changes.map((c) => c.gain)),
  },
  gain: {
    name: "Largest gain first",
    getKey: ({ changes }) => findMinimum(changes.map((c) => -c.gain)),
  },
  worst: { name: "Worst first", getKey: getWorstScore },
  best: { name: "Best first", getKey: (item) => negate(getWorstScore(item)) },
  label: { name: "Furthest from label", getKey: (item) => negate(getLabelDistance(item)) },
  newest: { name: "Newest first", getKey: ({ row }) => negate(row.time) },
  row: { name: "As in the data", getKey: ({ row }) => row.number },
};

function getWorstScore({ current }) {
  return findMinimum(current.filter(isScored).map(getOrientedScore));
}

function getLabelDistance({ current }) {
  const labelled = current.filter((result) => isScored(result) && result.label != null);
  return negate(findMinimum(labelled.map((r) => -Math.abs(getOrientedScore(r) - r.label))));
}

/** Return whether another model of the same judge gave a response the opposite verdict. */
function doModelsDisagree({ row, results }) {
  return row.responses.some(({ results: peers }) =>
    peers.some(
      (a) =>
        results.includes(a) &&
        peers.some((b) => getSeries(a).judge === getSeries(b).judge && haveOppositeVerdicts(a, b)),
    ),
  );
}

/** Return whether a response has both a good and a bad label or mark for one judge. */
function doAnnotatorsDisagree({ row, results }) {
  return row.responses.some((response) =>
    response.results.some((result) => {
      const labels = results.includes(result) ? getLabelsAndMarks(response, result) : [];
      return labels.some((label) => label.isGood !== labels[0].isGood);
    }),
  );
}

/** Narrow a row to one series, or to all of them if `seriesIndex` is -1. */
function buildItem(row, seriesIndex) {
  const isAll = seriesIndex < 0;
  const results = getCurrentResponses(row)
    .flatMap((response) => response.results)
    .filter((result) => isAll || result.series === seriesIndex);
  return {
    row,
    results,
    // A failure of the old side is not a failure of the run, unless that side is selected.
    current: results.filter((result) => !isAll || !getSeries(result).isOld),
    changes: row.changes.filter(
      ({ change }) => isAll || data.changes[change].series === seriesIndex,
    ),
  };
}

/** Return the predicate for the search, group, facets and period of `state`. */
function buildRowPredicate(state, group, terms) {
  const facets = FACET_NAMES.filter((name) => state[name]);
  const [from, to] = [state.from, state.to].map((text) => Date.parse(`${text}Z`) / 1000);
  return (row) =>
    (!group || row.group === group) &&
    facets.every((name) => row.facets?.[name] === state[name]) &&
    !(row.time < from || row.time >= to) &&
    terms.every((term) => term.test(getSearchText(row)));
}

const itemsBySeries = new Map();

/** Return the items that `state` selects, in order, with the validated options that apply. */
function runQuery(state) {
  const seriesIndex = data.series.findIndex((series) => series.name === state.judge);
  if (!itemsBySeries.has(seriesIndex)) {
    const items = data.rows.map((row) => buildItem(row, seriesIndex));
    itemsBySeries.set(
      seriesIndex,
      items.filter((item) => item.results.length),
    );
  }
  const judged = itemsBySeries.get(seriesIndex);
  const group = data.rows.some((row) => row.group === state.group) ? state.group : "";
  const show = Object.hasOwn(FILTERS, state.show) ? state.show : "";
  const terms = parseSearch(state.q);
  const isMatch = buildRowPredicate(state, group, terms);
  const matching = judged.filter(({ row }) => isMatch(row));
  const sorts = Object.keys(SORTS).filter((name) =>
    judged.some((i) => SORTS[name].getKey(i) !== null),
  );
  const sort =
    [state.sort, FILTERS[show].sort, ...sorts].find((name) => sorts.includes(name)) ?? "row";
  const items = matching
    .filter(FILTERS[show].test)
    .map((item) => [SORTS[sort].getKey(item) ?? Number.MAX_VALUE, item])
    .sort((a, b) => a[0] - b[0])
    .map(([, item]) => item);
  return { seriesIndex, group, show, sort, sorts, terms, judged, matching, items };
}
