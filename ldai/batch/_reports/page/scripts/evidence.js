// Renders what a judge saw. The labelling view uses this too, so nothing here shows a score.

const MAX_VISIBLE_ITEMS = 5;
const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

const renderSection = (heading, ...children) => el("div.part", el("h3", heading), children);

function getResponseName({ side, trial }) {
  return [side, trial != null && `trial ${trial + 1}`].filter(Boolean).join(", ");
}

/**
 * Render one field of the responses' samples: once if they all have the same value, and otherwise
 * side by side. `render` gets the value, and the value of the side to compare it with.
 */
function renderField(heading, responses, name, render) {
  const values = responses.map((response) => getSample(response)[name]);
  const serialized = values.map((value) => JSON.stringify(value));
  if (serialized.every((text) => text === serialized[0])) {
    const isEmpty = values[0] === null || (values[0].length === 0 && name !== "expectedTools");
    return !isEmpty && renderSection(heading, render(values[0]));
  }
  const columns = responses.map((response, index) =>
    renderSection(
      [heading, " · ", el("b", getResponseName(response))],
      values[index]?.length === 0 || values[index] === null
        ? el("p.note", "None.")
        : render(values[index], { other: values.at(index ? 0 : -1), isOld: index === 0 }),
    ),
  );
  return el("div.sides", columns);
}

/** Return the ranges in which `text` differs from the other side's. */
function getDiffRanges(text, otherText, isOld) {
  if (!otherText) return [];
  return isOld ? diffWords(text, otherText).deleted : diffWords(otherText, text).inserted;
}

/** Render a list. The middle of a long one is collapsed, unless it has a search match. */
function renderItems(items, { noun, headCount, terms, getText, render }) {
  const renderSlice = (start, end) =>
    items.slice(start, end).map((item, index) => render(item, start + index));
  if (items.length <= MAX_VISIBLE_ITEMS + 1) return renderSlice(0);
  const tailStart = items.length - (MAX_VISIBLE_ITEMS - headCount);
  const hasMatch = items
    .slice(headCount, tailStart)
    .some((item) => findMatches(getText(item), terms).length);
  const summary = `${formatNumber(tailStart - headCount)} more ${noun}s`;
  const middle = createDisclosure(summary, () => renderSlice(headCount, tailStart), hasMatch);
  return [renderSlice(0, headCount), middle, renderSlice(tailStart)];
}

/** Render media from the page's own data. A URL is shown as text, and never requested. */
function renderMedia(part) {
  const base64 = data.media[part.sha256];
  const name = part.name || part.kind;
  if (part.url) return el("p.note", `${name} at `, el("span.url", part.url), " (not loaded)");
  if (!base64) return el("p.note", `This ${part.kind} is not included in the page.`);
  if (IMAGE_TYPES.includes(part.mime_type)) {
    return el("img", { src: `data:${part.mime_type};base64,${base64}`, alt: name });
  }
  if (part.mime_type !== "application/pdf") return el("p.note", `${name} (${part.mime_type})`);
  const getBytes = () => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return createButton(`Download ${name} (PDF)`, () =>
    downloadFile("document.pdf", part.mime_type, [getBytes()]),
  );
}

function renderPart(part, terms, diffRanges) {
  if (part.type === "media") return renderMedia(part);
  if (part.type === "text") return renderText(part.text, terms, diffRanges);
  if (part.type === "tool_result") {
    return [
      part.is_error ? el("span.role.error", "failed") : el("span.role", "result"),
      el(
        "div.code",
        (part.parts ?? []).map((child) => renderPart(child, terms)),
      ),
    ];
  }
  const text = renderText(getPartText(part), terms, diffRanges);
  if (part.type === "thinking") return [el("span.role", "thinking"), text];
  return el(part.type === "tool_call" ? "div.code" : "div.note", text);
}

/** Render parts. Each is compared with the part at the same index on the other side. */
function renderParts(parts, terms, otherParts, isOld) {
  return parts.map((part, index) => {
    const otherText = otherParts?.[index] && getPartText(otherParts[index]);
    return renderPart(part, terms, getDiffRanges(getPartText(part), otherText, isOld));
  });
}

function renderMessages(messages, terms, { other, isOld } = {}) {
  const render = (message, index) =>
    el(
      isUserMessage(message) ? "div.turn.user" : "div.turn",
      el("span.role", message.name || message.role),
      el("div", renderParts(message.parts, terms, other?.[index]?.parts, isOld)),
    );
  return renderItems(messages, {
    noun: "message",
    headCount: 1,
    terms,
    getText: getMessageText,
    render,
  });
}

/** Split an agent's messages into steps. A step is a tool call with its result, or one other part. */
function groupSteps(messages) {
  const steps = [];
  const unanswered = new Map(); // Call id -> the steps that have no result yet.
  for (const [part, agent] of messages.flatMap(({ parts, name }) => parts.map((p) => [p, name]))) {
    const id = part.id ?? "";
    const call = part.type === "tool_result" && unanswered.get(id)?.shift();
    if (call) call.parts.push(part);
    else if (part.type !== "thinking" || part.text) steps.push({ parts: [part], agent });
    if (part.type === "tool_call")
      unanswered.set(id, [...(unanswered.get(id) ?? []), steps.at(-1)]);
  }
  return steps;
}

function renderSteps(messages, terms, { other, isOld } = {}) {
  const otherSteps = groupSteps(other ?? []);
  const render = (step, index) =>
    el(
      "div.turn.step",
      el("span.role", `Step ${index + 1}`, step.agent && ` · ${step.agent}`),
      el("div", renderParts(step.parts, terms, otherSteps[index]?.parts, isOld)),
    );
  const options = { noun: "step", headCount: 2, terms, getText: getMessageText, render };
  return renderItems(groupSteps(messages), options);
}

function renderTexts(texts, terms, noun) {
  const render = (text, index) =>
    el(
      "div.turn",
      texts.length > 1 && el("span.role", `${noun} ${index + 1}`),
      renderText(text, terms),
    );
  return renderItems(texts, { noun, headCount: 4, terms, getText: String, render });
}

function renderColumns(columns, terms) {
  const pairs = columns.map(([name, value]) => [
    el("dt", name),
    el("dd", renderText(value, terms)),
  ]);
  return el("dl.columns", pairs);
}

/** Render everything but the columns, for one response or for several side by side. */
function renderEvidence(responses, terms) {
  const renderResponse = (message, { other, isOld } = {}) =>
    el("div.turn.response", renderParts(message.parts, terms, other?.parts, isOld));
  const renderHistory = (messages, comparison) => renderMessages(messages, terms, comparison);
  const truncation = "A text is truncated here: the release that saved it kept only its start.";
  return [
    responses.some((response) => response.isTruncated) && el("p.notice", truncation),
    renderField("Prompt", responses, "prompt", renderHistory),
    renderField("Conversation", responses, "conversation", renderHistory),
    renderField("Steps", responses, "steps", (steps, comparison) =>
      renderSteps(steps, terms, comparison),
    ),
    renderField("Response", responses, "response", renderResponse),
    renderField("Expected answer", responses, "expected", (texts) =>
      renderTexts(texts, terms, "option"),
    ),
    renderField("Expected tool calls", responses, "expectedTools", (calls) =>
      calls.length ? el("div.code", renderTexts(calls, terms, "call")) : el("p.note", "No call."),
    ),
    renderField("Documents", responses, "documents", (texts) =>
      renderTexts(texts, terms, "document"),
    ),
  ];
}
