import { get } from "./api.js";
import { lineChart } from "./chart.js";
import { bytes, facts, fill, h } from "./dom.js";

const SECONDS = 60;

function tile(title, figure, note) {
  return h("section.card", h("h3", title), h(".figure", figure), h("small", note));
}

function chart(title, samples, ...keys) {
  const now = samples.at(-1).at;
  const series = keys.map((key) => ({ points: samples.map((sample) => ({ x: sample.at - now, y: sample[key] })) }));
  const legend = keys.length > 1 && keys.map((key, index) => h(`span.series-${index}`, `● ${key}`));
  return h("section.card", h(".row.apart", h("h2", title), h(".row", legend)), lineChart({ title, series, xLabel: "seconds", xRange: [-SECONDS, 0], top: 4, dots: false }));
}

function describe(base) {
  const { name, device, precision, runner, context, stats } = base;
  return h("section.card", h("h2", name), facts({ Device: device, Precision: precision, Runner: runner, Context: `${context} tokens`, Engines: String(stats.engines) }));
}

export function live({ status, signal }) {
  const [body, problem] = [h(".stack"), h("p.error", { role: "alert" })];
  let samples = [];
  function draw({ bases, adapter_memory, process_memory }) {
    const total = (key) => bases.reduce((sum, { stats }) => sum + (stats[key].length ?? stats[key]), 0);
    const [at, generated, last] = [performance.now() / 1000, total("generated_tokens"), samples.at(-1)];
    const rate = last ? Math.max(0, generated - last.generated) / (at - last.at) : 0;
    samples = [...samples, { at, generated, rate, running: total("running"), waiting: total("waiting") }].filter((sample) => sample.at > at - SECONDS);
    const hits = Math.round((100 * total("cached_tokens")) / (total("prompt_tokens") || 1));
    fill(
      body,
      h(
        ".columns",
        tile("Throughput", `${rate.toFixed(0)} tokens/s`, `${generated.toLocaleString()} generated since start-up`),
        tile("Queue", `${total("running")} running`, `${total("waiting")} waiting`),
        tile("KV memory", bytes(total("kv_used_bytes") + total("kv_cached_bytes")), `of ${bytes(total("kv_total_bytes"))}; ${hits}% of prompt tokens were cached`),
        tile("Adapter memory", bytes(total("adapter_bytes")), `of ${bytes(adapter_memory)}; ${total("resident")} loaded; process ${bytes(process_memory)}`),
      ),
      h(".columns", chart("Tokens a second", samples, "rate"), chart("Sequences", samples, "running", "waiting")),
      bases.map(describe),
    );
  }
  async function poll() {
    if (signal.aborted) return;
    problem.textContent = await get("admin/status").then(draw).then(() => "", (error) => error.message);
    setTimeout(poll, 1000);
  }
  draw(status);
  setTimeout(poll, 1000);
  return [h("h1", "Live"), problem, body];
}
