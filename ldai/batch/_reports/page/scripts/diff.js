// Word-level diff, by Myers' greedy algorithm for the shortest edit script.

// Past this many edits the texts have little in common, and a diff would mark nearly everything.
const MAX_EDIT_DISTANCE = 600;
// A word, or one character: punctuation, or a script that is written without spaces.
const DIFF_TOKEN =
  /(?:(?![\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}])[\p{L}\p{N}\p{M}])+|\S\p{M}*/gu;

/** Return the ranges of `oldText` that were deleted, and the ranges of `newText` that were added. */
function diffWords(oldText, newText) {
  const [oldTokens, newTokens] = [oldText, newText].map((text) => [...text.matchAll(DIFF_TOKEN)]);
  const edits = findEdits(...[oldTokens, newTokens].map((tokens) => tokens.map(([word]) => word)));
  if (!edits) return { deleted: [], inserted: [] };
  return {
    deleted: toRanges(oldTokens, edits.deleted, "del"),
    inserted: toRanges(newTokens, edits.inserted, "ins"),
  };
}

/** Return the ascending indices of deleted and inserted words, or null if there are too many. */
function findEdits(oldWords, newWords) {
  // trace[d][k + d] is the furthest index in `oldWords` that d edits reach on diagonal k.
  const trace = [];
  const isInsertion = (d, k) =>
    k === -d || (k !== d && trace[d - 1][k + d - 2] < trace[d - 1][k + d]);
  for (let d = 0; d <= MAX_EDIT_DISTANCE; d++) {
    trace.push(new Int32Array(2 * d + 1));
    for (let k = -d; k <= d; k += 2) {
      let x = d && (isInsertion(d, k) ? trace[d - 1][k + d] : trace[d - 1][k + d - 2] + 1);
      while (x < oldWords.length && oldWords[x] === newWords[x - k]) x++;
      trace[d][k + d] = x;
      if (x < oldWords.length || x - k < newWords.length) continue;
      const edits = { deleted: [], inserted: [] };
      for (; d > 0; d--) {
        const wasInsertion = isInsertion(d, k);
        k += wasInsertion ? 1 : -1;
        const previousX = trace[d - 1][k + d - 1];
        if (wasInsertion) edits.inserted.unshift(previousX - k);
        else edits.deleted.unshift(previousX);
      }
      return edits;
    }
  }
  return null;
}

/** Convert token indices to character ranges. Adjacent tokens form one range. */
function toRanges(tokens, indices, tag) {
  const ranges = [];
  indices.forEach((index, position) => {
    const { index: start, 0: word } = tokens[index];
    if (indices[position - 1] === index - 1) ranges.at(-1).end = start + word.length;
    else ranges.push({ start, end: start + word.length, tag });
  });
  return ranges;
}
