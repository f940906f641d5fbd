// Selects rows, and downloads them in the export format (batch/_data/export_format.py).

const selectedRows = new Set();

function setSelected(rows, isSelected) {
  for (const row of rows) selectedRows[isSelected ? "add" : "delete"](row);
  renderPage();
}

/** Return the response that represents a row: the selected judge's side, or else the newest side. */
function getExportedResponse(row, seriesIndex) {
  const responses = getCurrentResponses(row).filter((response) => response.hash);
  const side = (data.series[seriesIndex] ?? responses.at(-1))?.side;
  const trials = responses.filter((response) => response.side === side);
  // Among trials, a failed one is what a regression test needs.
  const failed = trials.find(({ results }) => results.some((result) => result.passed === false));
  return failed ?? trials[0] ?? responses.at(-1);
}

/** Return the selected responses that the page holds completely, in the order of the data. */
function listExportedResponses() {
  const seriesIndex = data.series.findIndex((series) => series.name === readState().judge);
  return data.rows
    .filter((row) => selectedRows.has(row))
    .map((row) => getExportedResponse(row, seriesIndex))
    .filter((response) => response && !response.isTruncated && hasAllMedia(response));
}

function downloadRows() {
  // The line is extended as text, since parsing it would change numbers such as 1.0.
  const lines = listExportedResponses().map(({ line, media }) => {
    if (!media) return `${line}\n`;
    const contents = Object.fromEntries(media.map((hash) => [hash, data.media[hash]]));
    return `${line.slice(0, -1)}, "ldai_media": ${JSON.stringify(contents)}}\n`;
  });
  if (lines.length) downloadFile("rows.jsonl", "application/jsonl", lines);
}

function renderSelection({ items }) {
  const selectedCount = items.filter(({ row }) => selectedRows.has(row)).length;
  const selectAll = getElement("select-all");
  selectAll.checked = selectedCount > 0 && selectedCount === items.length;
  selectAll.indeterminate = selectedCount > 0 && selectedCount < items.length;
  selectAll.onchange = () =>
    setSelected(
      items.map(({ row }) => row),
      selectAll.checked,
    );
  getElement("selection").hidden = !selectedRows.size;
  const exportedCount = listExportedResponses().length;
  const omittedCount = selectedRows.size - exportedCount;
  setEnabled("download-rows", exportedCount > 0);
  setChildren(
    getElement("selection-count"),
    `${formatCount(selectedRows.size, "row")} selected`,
    omittedCount > 0 &&
      `; ${formatNumber(omittedCount)} cannot be downloaded: a response, text or image is missing`,
  );
}

function initializeSelection() {
  getElement("download-rows").onclick = downloadRows;
  getElement("clear-selection").onclick = () => {
    setSelected([...selectedRows], false);
    getElement("select-all").focus();
  };
}
