// The view of one row, in a dialog over the list: the verdicts, then the evidence, then the marks.

const dialog = getElement("row");
let openRow = null;

function renderRowDialog(state, query) {
  const row = state.view !== "label" && rowsByKey.get(state.id);
  if (!row) {
    dialog.close();
    if (openRow)
      getElement(`open-${openRow.number}`)?.focus({ preventScroll: Boolean(history.state) });
    openRow = null;
    return;
  }
  const index = query.items.findIndex((item) => item.row === row);
  setChildren(getElement("row-heading"), getRowTitle(row));
  setChildren(
    getElement("row-index"),
    index >= 0 && `${index + 1} of ${formatNumber(query.items.length)}`,
  );
  setEnabled("previous-row", index > 0);
  setEnabled("next-row", index + 1 < query.items.length);
  getElement("select-row").ariaPressed = String(selectedRows.has(row));
  if (row === openRow) return;
  openRow = row;
  setChildren(getElement("row-body"), renderRowBody(row, query.terms));
  if (!dialog.open) dialog.showModal();
  getElement("row-heading").focus();
  dialog.scrollTop = 0;
  dialog.querySelector("mark")?.scrollIntoView({ block: "nearest" });
}

function renderRowBody(row, terms) {
  const facets = FACET_NAMES.filter((name) => row.facets?.[name]).map((name) => [
    `${name} `,
    el("a", { href: buildHash({ view: "rows", [name]: row.facets[name] }, {}) }, row.facets[name]),
  ]);
  const facts = [
    row.id && (row.time == null ? `Row ${row.number}` : `id ${row.id}`),
    row.group && !Object.hasOwn(row.facets ?? {}, data.by) && `${data.by}: ${row.group}`,
    ...facets,
  ];
  const verdicts = row.responses.map((response) => {
    const name = row.responses.length > 1 && [" · ", el("b", getResponseName(response))];
    const results = response.results.map((result) => renderResult(result, response, terms));
    return renderSection(["Verdict", name], results);
  });
  return [
    el(
      "p.note.facts",
      facts.filter(Boolean).map((fact) => el("span", fact)),
    ),
    row.changes.length > 0 && el("div.result.changes", row.changes.map(renderChangeLine)),
    el("div.sides.verdicts", verdicts),
    renderEvidence(row.responses, terms),
    renderField("Other columns", row.responses, "columns", (columns) =>
      renderColumns(columns, terms),
    ),
    renderRowMarks(row),
  ];
}

function renderResult(result, response, terms) {
  const renderVerdict = (verdict, name) => [
    el(
      "p.result-line",
      name,
      verdict.value != null && el("span.note", "answered ", el("b", verdict.value)),
      renderScoreBadge(verdict),
    ),
    verdict.reasoning && renderText(verdict.reasoning, terms),
  ];
  const series = getSeries(result);
  const name = renderSeriesName({
    ...series,
    name: response.side ? series.nameOnSide : series.name,
  });
  const labels = getLabelsAndMarks(response, result).map(
    ({ annotator: author, isGood, value, note }) =>
      el(
        "div.label",
        `${author || "Label"}: `,
        el("b", isGood ? "good" : "bad"),
        value > 0 && value < 1 && ` (${Number(value.toFixed(2))})`,
        note && renderText(note, terms),
      ),
  );
  const repeats = result.repeats.map((repeat) =>
    renderVerdict(repeat, el("span.judge.repeat", "Repeat")),
  );
  return el("div.result", renderVerdict(result, name), repeats, labels);
}

function renderRowMarks(row) {
  const renderEditor = (response, judge) => {
    const editor = renderMarkEditor(row, response, judge, (label) => {
      const mark = getOwnMark(row, response, judge);
      updateMark(mark, { label });
      const updated = renderEditor(response, judge);
      editor.replaceWith(updated);
      updated.querySelector(`.${label}`).focus();
      renderPage();
    });
    return editor;
  };
  const responses = getCurrentResponses(row).filter((response) => response.hash);
  const renderEditors = () => [
    el(
      "p.note",
      `Your marks as ${annotator}. You chose this row, so a new mark is not part of the random ` +
        "sample that the corrected pass rate needs. The Label view downloads it in a separate file.",
    ),
    el(
      "div.sides",
      responses.map((response) => {
        const judges = new Set(response.results.map((result) => getSeries(result).judge));
        const name = responses.length > 1 && el("p.note", getResponseName(response));
        return el(
          "div",
          name,
          [...judges].map((judge) => renderEditor(response, judge)),
        );
      }),
    ),
  ];
  const hasMarks = responses.some((response) => getResponseMarks(response).length);
  const marks = createDisclosure("Label this row", renderEditors, hasMarks);
  marks.id = "row-marks";
  return responses.length > 0 && marks;
}

/** Open the next or the previous row of the list, and go to its page. */
function changeRow(step) {
  const { items } = runQuery(readState());
  const index = items.findIndex((item) => item.row === openRow) + step;
  if (!items[index]) return;
  const page = Math.floor(index / PAGE_SIZE) + 1;
  navigate({ id: items[index].row.key, page: page > 1 ? page : "" }, { replace: true });
}

function initializeRowDialog() {
  const closeRow = () => navigate({ id: "" });
  getElement("previous-row").onclick = () => changeRow(-1);
  getElement("next-row").onclick = () => changeRow(1);
  getElement("select-row").onclick = () => setSelected([openRow], !selectedRows.has(openRow));
  getElement("close-row").onclick = closeRow;
  // The browser closes a dialog on Escape, and the URL must follow.
  dialog.onclose = () => !dialog.open && openRow && closeRow();
  dialog.onmousedown = (event) => event.target === dialog && event.offsetX < 0 && closeRow();
}
