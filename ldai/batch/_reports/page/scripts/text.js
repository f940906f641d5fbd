// Renders a text with its search matches and diff ranges. A long text is collapsed around those.

const COLLAPSED_LENGTH = 320;
const COLLAPSED_LINES = 6;
const CONTEXT_LENGTH = 70;
const MAX_CONTEXT_WINDOWS = 5;
const EXCERPT_LENGTH = 320;

/** Return the nodes of `text` from `start` to `end`, with each of `ranges` wrapped in its tag. */
function renderRanges(text, ranges, start = 0, end = text.length) {
  const overlapping = ranges.filter((range) => range.end > start && range.start < end);
  const inner = overlapping.flatMap((range) => [range.start, range.end]);
  const boundaries = [...new Set([start, end, ...inner.filter((n) => n > start && n < end)])];
  boundaries.sort((a, b) => a - b);
  return boundaries
    .slice(1)
    .map((segmentEnd, index) =>
      overlapping
        .filter((range) => range.start < segmentEnd && range.end >= segmentEnd)
        .reduce(
          (node, { tag }) => el(tag, node),
          text.slice(boundaries[index], segmentEnd).toWellFormed(),
        ),
    );
}

/** Return the [start, end] windows that stay visible while `text` is collapsed. */
function getVisibleWindows(text, ranges) {
  const head = text.slice(0, COLLAPSED_LENGTH).split("\n").slice(0, COLLAPSED_LINES).join("\n");
  const isShort =
    text.length < 2 * COLLAPSED_LENGTH && text.split("\n").length < 2 * COLLAPSED_LINES;
  if (isShort) return [[0, text.length]];
  const windows = [[0, head.length]];
  for (const range of ranges.toSorted((a, b) => a.start - b.start)) {
    const start = Math.max(range.start - CONTEXT_LENGTH, 0);
    const end = Math.min(
      Math.min(range.end, start + COLLAPSED_LENGTH) + CONTEXT_LENGTH,
      text.length,
    );
    const last = windows.at(-1);
    if (start <= last[1] && end - last[0] <= 2 * COLLAPSED_LENGTH) last[1] = Math.max(last[1], end);
    else if (windows.length <= MAX_CONTEXT_WINDOWS && end > last[1])
      windows.push([Math.max(start, last[1]), end]);
  }
  return windows;
}

function renderText(text, terms, diffRanges = []) {
  if (!text.trim()) return el("p.note", "(empty)");
  const matches = findMatches(text, terms);
  const ranges = [...matches, ...diffRanges];
  const windows = getVisibleWindows(text, matches.length ? matches : diffRanges);
  const renderCollapsed = () =>
    windows.map(([start, end], index) => [
      renderRanges(text, ranges, start, end),
      end < (windows[index + 1]?.[0] ?? text.length) && el("span.ellipsis", " … "),
    ]);
  const block = el("div.text", renderCollapsed());
  if (!block.querySelector(".ellipsis")) return block;
  const expandLabel = `Show all ${formatNumber(text.length)} characters`;
  const toggle = el("button.link", { type: "button", ariaExpanded: "false" }, expandLabel);
  toggle.onclick = () => {
    const isExpanded = toggle.ariaExpanded === "false";
    toggle.ariaExpanded = String(isExpanded);
    setChildren(toggle, isExpanded ? "Show less" : expandLabel);
    setChildren(block, isExpanded ? renderRanges(text, ranges) : renderCollapsed());
    if (!isExpanded) block.scrollIntoView({ block: "nearest" });
  };
  return el("div", block, toggle);
}

/** Return an excerpt for the list. It starts near the first match, or else at `focusOffset`. */
function renderExcerpt(text, terms, focusOffset = 0) {
  const matches = findMatches(text, terms);
  const offset = matches[0]?.start ?? focusOffset;
  const start = offset > 60 ? offset - 30 : 0;
  const end = Math.min(start + EXCERPT_LENGTH, text.length);
  return [start > 0 && "…", renderRanges(text, matches, start, end), end < text.length && "…"];
}
