// The run, as page/data.py serializes it.
//
// series    One judge on one model and side: {name, nameOnSide, judge, lowerIsBetter, isOld, side}.
// changes   The comparisons: {name, series, oldSeries}, with indices into `series`.
// rubrics   Each judge's rubric or description, by its key.
// media     Base64 images and PDFs by SHA-256. Those past the page's size limit are absent.
// rows      {number, key, id, time, group, facets, isSampled, responses, changes}. `key` identifies
//           the row in a URL. `facets` has the variation, user, session and feedback of live traffic.
// response  {side, trial, isBaseline, isTruncated, line, media, hash, markKey, results}. `line` is
//           the response as a line of an export, without its media. `hash` is absent if generation
//           failed.
// result    {series, score, text, passed, value, reasoning, error, label, labels, repeats}
// change    {change, gain, old, new}. `gain` is positive for an improvement.

const data = JSON.parse(getElement("data").textContent);
const rowsByKey = new Map(data.rows.map((row) => [row.key, row]));
const judgeKeys = [...new Set(data.series.map((series) => series.judge))];

const getSeries = (result) => data.series[result.series];
const getCurrentResponses = (row) => row.responses.filter((response) => !response.isBaseline);
const hasAllMedia = (response) => (response.media ?? []).every((hash) => hash in data.media);

/** Return a row's title. The ids of live traffic are random, so such a row is named by its time. */
function getRowTitle(row) {
  return row.time != null ? formatTime(row.time) : row.id || `Row ${row.number}`;
}

const SYSTEM_ROLES = ["system", "developer"];
const USER_ROLES = ["user", "human"];
const isUserMessage = ({ role, parts }) =>
  USER_ROLES.includes(role.toLowerCase()) && parts.some((part) => part.type !== "tool_result");
const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Parse JSON, and keep the digits of numbers that a double would change, such as long ids. */
function parseExactJson(text) {
  if (!JSON.rawJSON || !/\d{16}|\.0\b/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" ? JSON.rawJSON(source) : value,
  );
}

function parseMessage(message, defaultRole) {
  const { role, name, content, parts } =
    typeof message === "string" ? { content: message } : message;
  return { role: role ?? defaultRole, name, parts: parts ?? [{ type: "text", text: content }] };
}

/** Return a response's export line, with its history split into prompt, conversation and steps. */
function getSample(response) {
  return (response.sample ??= parseSample(response.line));
}

function parseSample(line) {
  const { id, input, output, expected, documents, expected_tools, label, variables, ...others } =
    parseExactJson(line);
  const history = [input].flat().map((message) => parseMessage(message, "user"));
  const promptLength = history.findIndex(({ role }) => !SYSTEM_ROLES.includes(role.toLowerCase()));
  const promptEnd = promptLength < 0 ? history.length : promptLength;
  const stepsStart = Math.max(promptEnd, history.findLastIndex(isUserMessage) + 1);
  const columns = Object.entries(others).filter(([name]) => !name.startsWith("ldai_"));
  return {
    prompt: history.slice(0, promptEnd),
    conversation: history.slice(promptEnd, stepsStart),
    steps: history.slice(stepsStart),
    response: output == null ? null : parseMessage(output, "assistant"),
    expected: [expected ?? []].flat(),
    expectedTools: expected_tools?.map(formatCall) ?? null,
    documents: documents ?? [],
    columns: [...columns, ...Object.entries(variables ?? {})].map(([name, value]) => [
      name,
      formatValue(value),
    ]),
  };
}

function formatCall(call) {
  return `${call.name}(${call.arguments == null ? "" : formatValue(call.arguments)})`;
}

/** Return the text of a message part, for search, diffs and excerpts. */
function getPartText(part) {
  if (part.type === "tool_call") return formatCall(part);
  if (part.type === "omitted") return `[${part.description}]`;
  if (part.type === "media") return `[${part.name || part.kind}]`;
  return part.type === "tool_result" ? getMessageText(part) : (part.text ?? "");
}

const getMessageText = (message) => (message?.parts ?? []).map(getPartText).join("\n");
