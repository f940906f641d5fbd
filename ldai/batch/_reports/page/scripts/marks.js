// Stores marks in the browser, and writes them as a labels file.
//
// A mark is {markKey, judge, annotator, id, hash, label, note, isRandom, time}. `label` is "good",
// "bad", or null for a note that has no label yet. `isRandom` means that the row was offered in
// random order. Each mark has its own storage key, so that two tabs cannot overwrite each other.

const MARK_PREFIX = "ldai-mark-v2:";
const LEGACY_MARK_PREFIX = "ldai-mark-v1:";
const LABEL_COLUMNS = ["id", "judge", "label", "annotator", "note", "response_hash"];

/** markKey -> storage key -> mark. It holds the marks of every report that this browser stores. */
const marksByResponse = new Map();
const undoStack = [];
let hasStorageError = false;

/** Run a function on `localStorage`, which a browser may block, and which may be full. */
function accessStorage(operation) {
  try {
    return operation(localStorage);
  } catch {
    hasStorageError = true;
    return null;
  }
}

function loadSetting(name, defaultValue) {
  const value = accessStorage((storage) => storage.getItem(`ldai-${name}`)) ?? defaultValue;
  return saveSetting(name, value);
}

function saveSetting(name, value) {
  accessStorage((storage) => storage.setItem(`ldai-${name}`, value));
  return value;
}

const anonymousName = loadSetting(
  "anonymous-name",
  `anonymous-${Math.random().toString(36).slice(2, 6)}`,
);
let annotator = loadSetting("annotator", "") || anonymousName;

const isSameName = (a, b) => a.toLowerCase() === b.toLowerCase();
const getStorageKey = (mark) =>
  MARK_PREFIX + JSON.stringify([mark.markKey, mark.judge, mark.annotator.toLowerCase()]);
const getLabelId = (row) => row.id || String(row.number);

function cacheMark(mark) {
  if (!marksByResponse.has(mark.markKey)) marksByResponse.set(mark.markKey, new Map());
  marksByResponse.get(mark.markKey).set(getStorageKey(mark), mark);
}

/** Store a mark, or delete it if it has neither a label nor a note. */
function storeMark(mark) {
  cacheMark(mark);
  const key = getStorageKey(mark);
  accessStorage((storage) =>
    mark.label || mark.note ? storage.setItem(key, JSON.stringify(mark)) : storage.removeItem(key),
  );
}

function loadMarks() {
  const entries = accessStorage(Object.entries) ?? [];
  for (const [key, value] of entries) {
    if (key.startsWith(MARK_PREFIX)) accessStorage(() => cacheMark(JSON.parse(value)));
  }
  // Version 1 had one mark for all judges, which becomes a label that is bound to none.
  const legacyMarks = new Map(entries.filter(([key]) => key.startsWith(LEGACY_MARK_PREFIX)));
  for (const row of legacyMarks.size ? data.rows : []) {
    const response = row.responses.at(-1);
    const key = LEGACY_MARK_PREFIX + response.legacyMarkKey;
    if (!legacyMarks.has(key)) continue;
    storeMark({ ...getOwnMark(row, response, ""), label: legacyMarks.get(key), isRandom: true });
    if (!hasStorageError) localStorage.removeItem(key);
  }
}

/** Return every annotator's marks of a response. */
function getResponseMarks(response) {
  const marks = marksByResponse.get(response.markKey);
  return marks ? [...marks.values()].filter((mark) => mark.label) : [];
}

/** Return the current annotator's mark, or a blank one. */
function getOwnMark(row, response, judge) {
  const { markKey, hash } = response;
  const blank = {
    markKey,
    judge,
    annotator,
    id: row.id,
    hash,
    label: null,
    note: "",
    isRandom: false,
  };
  return marksByResponse.get(markKey)?.get(getStorageKey(blank)) ?? blank;
}

/** Return a result's labels and this browser's marks. A mark replaces its annotator's label. */
function getLabelsAndMarks(response, result) {
  const marks = getResponseMarks(response).filter((mark) => mark.judge === getSeries(result).judge);
  if (!marks.length) return result.labels;
  return [
    ...result.labels.filter(
      (label) => !marks.some((m) => isSameName(m.annotator, label.annotator)),
    ),
    ...marks.map((mark) => ({ ...mark, isGood: mark.label === "good" })),
  ];
}

function updateMark(mark, changes) {
  if ("label" in changes) undoStack.push(mark);
  storeMark({ ...mark, ...changes, time: Date.now() });
}

/** Revert the last change of a label, and return the restored mark. */
function undoMark() {
  const mark = undoStack.pop();
  if (mark) storeMark(mark);
  return mark;
}

/** Switch to another annotator, who takes over the marks that were made without a name. */
function setAnnotator(name) {
  annotator = saveSetting("annotator", name.trim()) || anonymousName;
  undoStack.length = 0;
  for (const marks of annotator === anonymousName ? [] : marksByResponse.values()) {
    for (const mark of [...marks.values()].filter(
      (m) => m.annotator === anonymousName && m.label,
    )) {
      storeMark({ ...mark, annotator });
      storeMark({ ...mark, label: null, note: "" });
    }
  }
}

/**
 * Return the marks to list and download, as {mark, id, row, response}: those of this page's rows,
 * and those that this page's judges have on other rows, such as the rows of an earlier period.
 */
function listMarks() {
  const onPage = data.rows.flatMap((row) =>
    getCurrentResponses(row).flatMap((response) =>
      getResponseMarks(response).map((mark) => ({ mark, id: getLabelId(row), row, response })),
    ),
  );
  const onPageMarks = new Set(onPage.map(({ mark }) => mark));
  const offPage = [...marksByResponse.values()]
    .flatMap((marks) => [...marks.values()])
    .filter(
      (mark) => mark.label && mark.id && judgeKeys.includes(mark.judge) && !onPageMarks.has(mark),
    )
    .map((mark) => ({ mark, id: mark.id }));
  // A labels file has one line for each key. A mark on this page has priority.
  const getKey = ({ id, mark }) => JSON.stringify([id, mark.hash, mark.judge, mark.annotator]);
  return [...new Map([...offPage, ...onPage].map((entry) => [getKey(entry), entry])).values()];
}

/** Quote a CSV cell. An apostrophe keeps a spreadsheet from evaluating it as a formula. */
function formatCsvCell(text) {
  const escaped = /^(?:'|\s*[=+\-@＝＋－＠]|\t)/.test(text) ? `'${text}` : text;
  return `"${escaped.replaceAll('"', '""')}"`;
}

function downloadLabels(fileName, entries) {
  const lines = entries.map(({ id, mark }) =>
    [id, mark.judge, mark.label, mark.annotator, mark.note, mark.hash].map(formatCsvCell),
  );
  // Excel detects UTF-8 only by the byte order mark.
  const chunks = [LABEL_COLUMNS, ...lines].map((cells) => `${cells.join(",")}\r\n`);
  if (lines.length) downloadFile(fileName, "text/csv", ["\ufeff", ...chunks]);
}

/** Render the buttons and the note of one judge's mark. `onLabel` gets a label and the event. */
function renderMarkEditor(row, response, judge, onLabel) {
  const mark = getOwnMark(row, response, judge);
  const buttons = ["good", "bad"].map((label) =>
    el(
      `button.${label}`,
      {
        type: "button",
        ariaPressed: String(mark.label === label),
        onclick: (e) => onLabel(label, e),
      },
      label === "good" ? "Good" : "Bad",
    ),
  );
  const note = el("input", {
    value: mark.note,
    placeholder: "Note (optional)",
    ariaLabel: `Note for ${judge}`,
  });
  note.oninput = () => updateMark(getOwnMark(row, response, judge), { note: note.value });
  const rubric = data.rubrics[judge];
  return el(
    "fieldset.mark",
    el("legend", judge),
    rubric && el("div.rubric", renderText(rubric, [])),
    el("div.buttons", buttons, note),
  );
}
