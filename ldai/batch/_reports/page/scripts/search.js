// Full-text search that ignores case, accents, character width and the style of quotation marks.

const MAX_HIGHLIGHTS = 200;
const NON_ASCII = /[^\0-\x7f]/;
const searchIndex = new Map();

function normalizeText(text) {
  if (!NON_ASCII.test(text)) return text.toLowerCase();
  return text
    .replace(/[‘’‚‛′ʼ´]/g, "'")
    .normalize("NFKD")
    .toLowerCase()
    .replace(/[\u0300-\u036f\u00ad\u200b]/g, "")
    .replace(/[“”„‟«»「」]/g, '"')
    .replace(/[\u2010-\u2015\u2212]/g, "-")
    .replaceAll("ς", "σ")
    .replaceAll("ß", "ss");
}

/** Parse a search into one pattern for each word and for each phrase in quotation marks. */
function parseSearch(search) {
  return [...normalizeText(search).matchAll(/"([^"]+)"|[^\s"]+/g)]
    .map((match) => (match[1] ?? match[0]).trim())
    .filter(Boolean)
    .map((term) => term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, "\\s+"))
    .map((source) => new RegExp(source));
}

/** Return the ranges of `text` that match any of `terms`, as {start, end, tag}. */
function findMatches(text, terms) {
  if (!terms.length) return [];
  const pattern = new RegExp(terms.map((term) => term.source).join("|"), "g");
  const matches = normalizeText(text).matchAll(pattern).take(MAX_HIGHLIGHTS).toArray();
  const offsets = matches.length && NON_ASCII.test(text) ? mapNormalizedOffsets(text) : null;
  const toOriginal = (offset) => (offsets ? (offsets[offset] ?? text.length) : offset);
  return matches.map(({ index, 0: match }) => ({
    start: toOriginal(index),
    end: toOriginal(index + match.length),
    tag: "mark",
  }));
}

/** Return, for each offset in the normalized text, the offset in `text` that it came from. */
function mapNormalizedOffsets(text) {
  const offsets = [];
  let offset = 0;
  for (const character of text) {
    const length = character < "\x80" ? 1 : normalizeText(character).length;
    for (let count = 0; count < length; count++) offsets.push(offset);
    offset += character.length;
  }
  return offsets;
}

function getSearchText(row) {
  if (!searchIndex.has(row)) {
    const responseTexts = row.responses.map((response) => {
      const sample = getSample(response);
      const messages = [...sample.prompt, ...sample.conversation, ...sample.steps, sample.response];
      const results = response.results.flatMap((result) => [result, ...result.repeats]);
      return [
        messages.map(getMessageText),
        [sample.expected, sample.expectedTools, sample.documents],
        sample.columns.map(([, value]) => value),
        results.map((result) => [result.reasoning, result.value, result.error]),
        response.results.flatMap((result) => result.labels).map((label) => label.note),
      ];
    });
    const texts = [getRowTitle(row), row.id, Object.values(row.facets ?? {}), responseTexts];
    searchIndex.set(row, normalizeText(texts.flat(Infinity).join("\n")));
  }
  return searchIndex.get(row);
}

/** Build the index in short tasks, so that neither loading nor the first search blocks the page. */
function buildSearchIndex(start = 0) {
  const batchSize = 250;
  data.rows.slice(start, start + batchSize).forEach(getSearchText);
  if (start + batchSize < data.rows.length) setTimeout(buildSearchIndex, 0, start + batchSize);
}
