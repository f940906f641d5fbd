// The labelling view: one response at a time, in random order, with scores and labels hidden.

// A click this soon after the next row appears is the second half of a double click.
const DOUBLE_CLICK_MS = 500;
const MAX_LISTED_MARKS = 200;

let queue = []; // {row, response, judges}
let queueIndex = 0;
let judgeIndex = 0; // The judge that the G and B keys mark.
let lastAdvanceTime = -Infinity;

/** Hash a string to 32 bits: FNV-1a, and a final mix so that similar strings are far apart. */
function hashString(text) {
  let hash = 0x811c9dc5;
  for (let i = 0; i < text.length; i++) hash = Math.imul(hash ^ text.charCodeAt(i), 0x01000193);
  hash = Math.imul(hash ^ (hash >>> 16), 0x85ebca6b);
  return (hash ^ (hash >>> 13)) >>> 0;
}

const isMarked = ({ row, response }, judge) => {
  const mark = getOwnMark(row, response, judge);
  return Boolean(mark.label) && mark.isRandom;
};
const isComplete = (task) => task.judges.every((judge) => isMarked(task, judge));

/** Return who has answered `judge`'s question on a response, in a labels file or in this browser. */
function getAnnotators({ response }, judge) {
  const result = response.results.find((candidate) => getSeries(candidate).judge === judge);
  // Among several judges, an unbound label answers no particular judge's question.
  const labels = result.labels.filter((label) => label.isBound || judgeKeys.length === 1);
  const marks = getResponseMarks(response).filter((mark) => mark.judge === judge && mark.isRandom);
  return [...labels, ...marks].map((label) => label.annotator);
}

function listLabellingTasks() {
  const selectedJudge = getElement("label-judge").value;
  const tasks = new Map();
  for (const row of data.rows.filter(({ isSampled }) => isSampled)) {
    for (const response of getCurrentResponses(row).filter((r) => r.hash && hasAllMedia(r))) {
      const judges = [...new Set(response.results.map((result) => getSeries(result).judge))];
      const task = {
        row,
        response,
        judges: judges.filter((j) => !selectedJudge || j === selectedJudge),
      };
      if (task.judges.length) tasks.set(response.markKey, task);
    }
  }
  return [...tasks.values()];
}

/**
 * Order the responses by a hash of their content, which is random but survives a rewrite of the
 * page. The annotator's name seeds it, except where annotators overlap on purpose.
 */
function buildQueue() {
  const mode = getElement("assignment").value;
  const [part, partCount] = mode.includes("/") ? mode.split("/").map(Number) : [1, 1];
  const isOverlap = mode === "overlap";
  const isOffered = (task) =>
    task.judges.some((judge) => {
      const names = getAnnotators(task, judge);
      return isOverlap ? !names.some((name) => isSameName(name, annotator)) : !names.length;
    });
  const getRank = (task) => {
    if (!isOverlap) return hashString(annotator.toLowerCase() + task.response.markKey);
    const isLabelled = task.judges.some((judge) => getAnnotators(task, judge).length);
    return hashString(task.response.markKey) - (isLabelled ? 2 ** 32 : 0);
  };
  queue = listLabellingTasks()
    .filter(
      (task) =>
        task.judges.some((judge) => isMarked(task, judge)) ||
        (hashString(`part${task.response.markKey}`) % partCount === part - 1 && isOffered(task)),
    )
    .map((task) => [isComplete(task) ? -Infinity : getRank(task), task])
    .sort((a, b) => a[0] - b[0] || 0)
    .map(([, task]) => task);
  moveToTask(queue.filter(isComplete).length);
}

function moveToTask(index, judge = null) {
  queueIndex = Math.min(Math.max(index, 0), queue.length);
  const task = queue[queueIndex];
  judgeIndex = Math.max(
    task?.judges.findIndex((j) => (judge ? j === judge : !isMarked(task, j))),
    0,
  );
  setChildren(getElement("label-row"), task ? renderBlindRow(task) : renderEndOfQueue());
  renderLabellingPanel();
}

/** Go to a task, and move the focus off the buttons so that Space and Enter cannot mark it. */
function showTask(index, judge) {
  moveToTask(index, judge);
  getElement("label-row").focus({ preventScroll: true });
  getElement("label-progress").scrollIntoView();
}

function renderBlindRow({ row, response }) {
  const { columns } = getSample(response);
  return [
    el("p.note", getRowTitle(row)),
    renderEvidence([response], []),
    // Collapsed, because the columns of an exported row include its earlier scores.
    columns.length > 0 && createDisclosure("Other columns", () => renderColumns(columns, [])),
  ];
}

function renderEndOfQueue() {
  if (!queue.length) {
    return el("p", "No row is left to label here. Choose other rows or another judge above.");
  }
  const skippedCount = queue.filter((task) => !isComplete(task)).length;
  const skipped = skippedCount
    ? `You skipped ${formatCount(skippedCount, "row")}; reload to see them. `
    : "";
  return el("p", `That was the last row. ${skipped}Download your marks to use them.`);
}

function renderLabellingPanel() {
  const task = queue[queueIndex];
  const editors = task?.judges.map((judge) =>
    renderMarkEditor(task.row, task.response, judge, (label, event) => {
      const isTooSoon = event.detail > 0 && event.timeStamp - lastAdvanceTime < DOUBLE_CLICK_MS;
      if (isTooSoon || event.detail > 1) getElement("label-row").focus({ preventScroll: true });
      else markTask(judge, label);
    }),
  );
  editors?.[judgeIndex].classList.add("active");
  setChildren(getElement("label-editors"), editors);
  const completeCount = formatNumber(queue.filter(isComplete).length);
  setChildren(
    getElement("marked"),
    el("b", completeCount),
    ` of ${formatNumber(queue.length)} marked`,
  );
  setEnabled("back", queueIndex > 0);
  setEnabled("skip", Boolean(task));
  setEnabled("undo", undoStack.length > 0);
  getElement("unsaved").hidden = !hasStorageError;
  renderMarkList();
}

/** Mark the current task, and go on to its next unmarked judge or to the next task. */
function markTask(judge, label) {
  const task = queue[queueIndex];
  const wasComplete = isComplete(task);
  updateMark(getOwnMark(task.row, task.response, judge), { label, isRandom: true });
  const nextIndex = wasComplete
    ? task.judges.indexOf(judge) + 1
    : task.judges.findIndex((other) => !isMarked(task, other));
  if (task.judges[nextIndex]) {
    judgeIndex = nextIndex;
    renderLabellingPanel();
    getElement("label-editors").focus({ preventScroll: true });
  } else {
    lastAdvanceTime = performance.now();
    showTask(queueIndex + 1);
  }
}

function markActiveJudge(label) {
  if (queue[queueIndex]) markTask(queue[queueIndex].judges[judgeIndex], label);
}

function undoLastMark() {
  const mark = undoMark();
  if (!mark) return;
  const index = queue.findIndex(({ response }) => response.markKey === mark.markKey);
  showTask(index < 0 ? queueIndex : index, mark.judge);
}

function renderMarkList() {
  const entries = listMarks().sort((a, b) => b.mark.time - a.mark.time);
  const selectedCount = entries.filter(({ mark }) => !mark.isRandom).length;
  setEnabled("download-labels", entries.length > selectedCount);
  getElement("selected-labels").hidden = !selectedCount;
  setChildren(getElement("selected-label-count"), formatCount(selectedCount, "mark"));
  getElement("marks").hidden = !entries.length;
  setChildren(getElement("mark-count"), `All marks (${formatNumber(entries.length)})`);
  if (!getElement("marks").open) return;
  const items = entries.map(renderMarkItem);
  const older = items.slice(MAX_LISTED_MARKS);
  setChildren(
    getElement("mark-list"),
    items.slice(0, MAX_LISTED_MARKS),
    older.length > 0 &&
      el(
        "li",
        createDisclosure("Older marks", () => el("ul", older)),
      ),
  );
}

function renderMarkItem({ mark, id, row, response }) {
  const title = row ? getRowTitle(row) : `${id} (not on this page)`;
  const question = row && getMessageText(getSample(response).conversation.at(-1)).slice(0, 120);
  const update = (label) => {
    const index = [...getElement("mark-list").children].indexOf(item);
    storeMark({ ...mark, label });
    undoStack.push(mark);
    renderLabellingPanel();
    (
      getElement("mark-list").children[index]?.querySelector("button") ?? getElement("label-row")
    ).focus();
  };
  const opposite = mark.label === "good" ? "bad" : "good";
  const item = el(
    "li",
    el(
      "div",
      row ? el("a", { href: buildHash({ view: "rows", id: row.key }, {}) }, title) : title,
      el("span.note", ` · ${mark.judge || "all judges"} · ${mark.annotator}`),
      el("p.note", [question, mark.note && `Note: ${mark.note}`].filter(Boolean).join(" · ")),
    ),
    el(`span.badge.${mark.label === "good" ? "pass" : "fail"}`, mark.label),
    el(
      "div.buttons",
      createButton(`Change to ${opposite}`, () => update(opposite)),
      createButton("Remove", () => update(null)),
    ),
  );
  return item;
}

function clearMarks() {
  const entries = listMarks();
  if (!confirm(`Delete ${formatCount(entries.length, "mark")} from this browser permanently?`))
    return;
  for (const { mark } of entries) storeMark({ ...mark, label: null, note: "" });
  undoStack.length = 0;
  buildQueue();
}

function initializeLabelling() {
  const nameInput = getElement("annotator");
  nameInput.value = annotator === anonymousName ? "" : annotator;
  nameInput.onchange = () => {
    setAnnotator(nameInput.value);
    buildQueue();
  };
  setOptions("label-judge", [["", "All judges"], ...judgeKeys.map((judge) => [judge, judge])], "");
  getElement("label-judge").onchange = buildQueue;
  getElement("assignment").value = loadSetting("assignment", "own");
  getElement("assignment").onchange = ({ target }) => {
    saveSetting("assignment", target.value);
    buildQueue();
  };
  getElement("back").onclick = () => showTask(queueIndex - 1);
  getElement("skip").onclick = () => showTask(queueIndex + 1);
  getElement("undo").onclick = undoLastMark;
  getElement("marks").ontoggle = renderMarkList;
  getElement("clear-marks").onclick = clearMarks;
  const download = (name, isRandom) =>
    downloadLabels(
      name,
      listMarks().filter(({ mark }) => mark.isRandom === isRandom),
    );
  getElement("download-labels").onclick = () => download("labels.csv", true);
  getElement("download-selected-labels").onclick = () => download("labels-selected.csv", false);
  // Another tab has changed a mark.
  addEventListener("storage", ({ key, oldValue, newValue }) => {
    if (!key?.startsWith(MARK_PREFIX)) return;
    cacheMark(newValue ? JSON.parse(newValue) : { ...JSON.parse(oldValue), label: null, note: "" });
  });
}
