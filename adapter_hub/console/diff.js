import { h } from "./dom.js";

const MOST_CELLS = 1e6;

/** What changed from `before` to `after`, word by word, by their longest common subsequence. */
export function diff(before, after) {
  const [a, b] = [before, after].map((text) => text.match(/\w+|[^]/gu) ?? []);
  if (a.length * b.length > MOST_CELLS) return [h("del", before), h("ins", after)];
  const common = Array.from({ length: a.length + 1 }, () => new Uint32Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i][j] = a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const parts = [];
  let [removed, added] = ["", ""];
  function flush() {
    parts.push(removed && h("del", removed), added && h("ins", added));
    removed = added = "";
  }
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (a[i] === b[j] && a[i] === " " && removed && added) {
      removed += a[i++]; // a lone shared space would cut one change into many
      added += b[j++];
    } else if (a[i] === b[j]) {
      flush();
      parts.push(a[i++]);
      j++;
    } else if (j === b.length || (i < a.length && common[i + 1][j] >= common[i][j + 1])) removed += a[i++];
    else added += b[j++];
  }
  flush();
  return parts;
}
