import { lineChart } from "./chart.js";
import { bytes, facts, fill, h, heading, table } from "./dom.js";
import { polled } from "./poll.js";

const SECONDS = 60;
const LONGEST_GAP = 5; // after a longer one, the curves start again rather than bridge it

function tile(title, figure, note) {
  return h("section.card", h("h2.label", title), h(".figure", figure), h("small", note));
}

function chart(title, samples, ...keys) {
  const now = samples.at(-1).at;
  const points = (key) =>
    samples
      .filter((sample) => sample[key] !== null)
      .map((sample) => ({ x: sample.at - now, y: sample[key] }));
  const series = keys.map((key) => ({ points: points(key) }));
  const legend = keys.length > 1 && keys.map((key, index) => h(`span.series-${index}`, `● ${key}`));
  return h(
    "section.card",
    h(".row.apart", h("h2", title), h(".row", legend)),
    lineChart({ title, series, xLabel: "seconds", xRange: [-SECONDS, 0], top: 4, dots: false }),
  );
}

function describe({ name, device, precision, runner, context, stats }) {
  return h(
    "section.card",
    h("h2", name),
    facts({
      Device: device,
      Precision: precision,
      Runner: runner,
      Context: `${context} tokens`,
      Engines: String(stats.engines),
    }),
  );
}

function byVersion(versions) {
  const shown = (value, digits, unit = "") => (value === null ? "–" : value.toFixed(digits) + unit);
  const rows = versions.map((one) => [
    one.model,
    one.requests,
    one.outcomes.error ?? 0,
    one.outcomes.length ?? 0,
    shown(one.first_token_seconds, 2, " s"),
    shown(one.request_seconds, 2, " s"),
    one.scored ? `${shown(one.mean_score, 3)} of ${one.scored}` : "–",
  ]);
  return h(
    "section.card",
    h("h2", "Versions"),
    table(["Version", "Replies", "Errors", "Cut", "First token", "Whole reply", "Score"], rows),
    h("small", "Since start-up. Times and scores are means."),
  );
}

export function live({ status, signal }) {
  const body = h(".stack");
  let samples = [];
  function draw({ bases, adapter_memory, process_memory, versions }) {
    const total = (key) =>
      bases.reduce((sum, { stats }) => sum + (stats[key].length ?? stats[key]), 0);
    const [at, generated] = [performance.now() / 1000, total("generated_tokens")];
    samples = samples.filter(
      (sample) => sample.at > at - SECONDS && at - samples.at(-1).at < LONGEST_GAP,
    );
    const last = samples.at(-1);
    const rate = last ? Math.max(0, generated - last.generated) / (at - last.at) : null;
    samples.push({ at, generated, rate, running: total("running"), waiting: total("waiting") });
    const hits = Math.round((100 * total("cached_tokens")) / (total("prompt_tokens") || 1));
    const kvUsed = bytes(total("kv_used_bytes") + total("kv_cached_bytes"));
    const loaded = `${total("resident")} loaded; process ${bytes(process_memory)}`;
    fill(
      body,
      h(
        ".columns",
        tile(
          "Throughput",
          `${rate?.toFixed(0) ?? "–"} tokens/s`,
          `${generated.toLocaleString()} generated since start-up`,
        ),
        tile("Queue", `${total("running")} running`, `${total("waiting")} waiting`),
        tile(
          "KV memory",
          kvUsed,
          `of ${bytes(total("kv_total_bytes"))}; ${hits}% of prompt tokens were cached`,
        ),
        tile(
          "Adapter memory",
          bytes(total("adapter_bytes")),
          `of ${bytes(adapter_memory)}; ${loaded}`,
        ),
      ),
      h(
        ".columns",
        chart("Tokens a second", samples, "rate"),
        chart("Sequences", samples, "running", "waiting"),
      ),
      versions.length > 0 && byVersion(versions),
      bases.map(describe),
    );
  }
  draw(status);
  return [heading("Live"), polled(body, { path: "admin/status", signal, draw })];
}
