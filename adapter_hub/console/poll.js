import { get } from "./api.js";
import { h } from "./dom.js";

const EVERY = 1000;
const PATIENCE = 3000;

/** Wraps `content`, whose figures `draw` renews from `path`, and marks them while they are out of date. */
export function polled(content, { path, signal, draw }) {
  const problem = h("p.error", { role: "alert" });
  let drawnAt = new Date();
  function mark(cause) {
    content.classList.toggle("stale", Boolean(cause));
    const text = cause ? `${cause} These figures are from ${drawnAt.toLocaleTimeString()}.` : "";
    if (problem.textContent !== text) problem.textContent = text;
  }
  async function poll() {
    if (signal.aborted) return;
    const overdue = setTimeout(mark, PATIENCE, "The hub does not answer yet.");
    try {
      draw(await get(path, signal));
      drawnAt = new Date();
      mark(null);
    } catch (error) {
      if (!signal.aborted) mark(error.message);
    }
    clearTimeout(overdue);
    setTimeout(poll, EVERY);
  }
  setTimeout(poll, EVERY);
  return h(".stack", problem, content);
}
