import { adapterPath, call, download, get, servable } from "./api.js";
import { lineChart } from "./chart.js";
import { modelPicker } from "./compare.js";
import { diff } from "./diff.js";
import { action, badge, dialog, empty, field, fill, h, link, notify, select, sideList, table, when } from "./dom.js";

const TONES = { done: "good", failed: "bad", running: "accent" };
const SHOWN_ROWS = 100;
const percent = (rate) => `${Math.round(rate * 100)}%`;
const fixed = (value) => value.toFixed(3);
const lowestLoss = (run) => Object.keys(run.models).filter((name) => run.models[name].loss !== null).sort((a, b) => run.models[a].loss - run.models[b].loss)[0];

function asBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result.split(",")[1] ?? ""), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

async function startRun() {
  const names = (await servable()).map(({ name, versions, current }) => (versions.length > 1 || !current ? `${name}@*` : name));
  const [picker, picked] = modelPicker([...names, "base"], [names[0], "base"]);
  const controls = [
    h(".drop", field("Data: JSON Lines, JSON or CSV", h("input", { name: "data", type: "file", required: true }))),
    picker,
    field("Most tokens for each reply (0 measures loss alone)", h("input", { name: "tokens", type: "number", min: 0, value: 256, required: true })),
  ];
  dialog("New evaluation", controls, "Start", async ({ data: { files: [file] }, tokens }) => {
    const run = await call("POST", "admin/evals", { models: picked(), data_base64: await asBase64(file), filename: file.name, max_tokens: +tokens.value });
    location.hash = link("evaluations", run.id);
  });
}

function chart(run, metric, title, format, top) {
  const measured = Object.entries(run.models).filter(([, model]) => model[metric] !== null);
  const stepped = Map.groupBy(measured.filter(([, model]) => model.step !== null), ([, model]) => model.reference.split("@")[0]);
  if (!stepped.size) return null;
  const point = ([name, model]) => ({ x: model.step, y: model[metric], label: `${name}: ${format(model[metric])}` });
  const series = [...stepped.values()].map((own) => ({ points: own.map(point).sort((a, b) => a.x - b.x) }));
  const levels = measured.filter(([, model]) => model.step === null).map(([label, model]) => ({ y: model[metric], label }));
  const legend = [...stepped.keys()].map((name, index) => h(`span.series-${index % 4}`, `● ${name}`));
  return h("section.card", h(".row.apart", h("h2", title), h(".row", legend)), lineChart({ title, series, levels, xLabel: "training step", format, top }));
}

function metricCell(model, metric, format, better) {
  if (model[metric] === null) return "–";
  const versus = better && model.versus_baseline?.[metric];
  if (!versus) return format(model[metric]);
  const signed = (value) => (value > 0 ? "+" : "") + format(value);
  const tone = versus.low * versus.high <= 0 ? "plain" : versus.difference * better > 0 ? "good" : "bad";
  return [format(model[metric]), h(`small.${tone}`, `[${signed(versus.low)}, ${signed(versus.high)}]`)];
}

function scores(run) {
  const best = lowestLoss(run);
  async function promote({ reference }) {
    await call("POST", adapterPath(reference, "/promote"));
    notify(`${reference} is current.`);
  }
  const rows = Object.entries(run.models).map(([name, model]) => [
    h("span", name, " ", name === best && badge("lowest loss", "good"), " ", name === run.baseline && badge("baseline")),
    model.step ?? "–",
    metricCell(model, "loss", fixed, -1),
    metricCell(model, "exact_match", percent, 1),
    metricCell(model, "json_valid", percent),
    metricCell(model, "truncated", percent),
    model.tokens_per_second?.toFixed(0) ?? "–",
    model.digest && Object.assign(action("Promote", () => promote(model)), { ariaLabel: `Promote ${name}` }),
  ]);
  const note = h("small", `In brackets: the 95% interval of its difference from ${run.baseline}, over the same rows.`);
  return h("section.card", table(["Model", "Step", "Loss", "Exact match", "Valid JSON", "Cut", "Tokens/s", ""], rows), note);
}

function changedRow(row, baseline) {
  const pane = (title, ...content) => h(".stack", h("h3", title), h("pre", content));
  return h(
    ".stack.changed",
    h(".row", badge(row.change, row.change === "better" ? "good" : "bad"), h("small", `line ${row.line}, loss ${fixed(row.baseline_loss)} → ${fixed(row.loss)}`), row.exact_match && badge("exact", "good")),
    h(".columns", pane("Prompt", row.messages.at(-1).content), pane("Expected", row.expected), row.output !== null && pane(`From ${baseline} to ${row.model}`, diff(row.baseline_output, row.output))),
  );
}

function changedRows(run) {
  const names = Object.keys(run.models).filter((name) => name !== run.baseline);
  if (!names.length) return null;
  const [model, changed, list] = [select("model", names, lowestLoss(run)), select("changed", ["any", "better", "worse"]), h(".stack")];
  async function load() {
    const query = new URLSearchParams({ model: model.value, changed: changed.value });
    const { data } = await get(`admin/evals/${run.id}/rows?${query}`);
    if (query.get("model") !== model.value || query.get("changed") !== changed.value) return;
    const more = data.length > SHOWN_ROWS && h("p.muted", `${data.length - SHOWN_ROWS} more are in the export.`);
    fill(list, data.length ? data.slice(0, SHOWN_ROWS).map((row) => changedRow(row, run.baseline)) : h("p.muted", "No row changed that way."), more);
  }
  (model.onchange = changed.onchange = () => load().catch((error) => fill(list, h("p.error", error.message))))();
  return h("section.card", h(".row.apart.bottom", h("h2", "Changed rows"), h(".row", field("Model", model), field("Change", changed))), list);
}

function details(run, refresh, signal) {
  const path = `admin/evals/${run.id}`;
  async function remove() {
    await call("DELETE", path);
    location.hash = "#evaluations";
    await refresh();
  }
  const isRunning = run.status === "running";
  const buttons = isRunning
    ? action("Cancel run", () => call("POST", `${path}/cancel`).then(refresh))
    : [
        ["csv", "jsonl"].map((format) => action(format.toUpperCase(), () => download(`${path}/rows?format=${format}`, `${run.id}.${format}`))),
        action("Delete", () => dialog("Delete this run?", h("p", "Its results cannot be recovered."), "Delete for good", remove, "danger"), "danger"),
      ];
  const progress = isRunning && h("progress", { max: run.total, value: run.done, "aria-label": "Rows done" });
  const title = h(".row", h("h2", run.data.filename), badge(run.status, TONES[run.status]), h("small", `${run.data.rows} rows`));
  const head = h(".card", h(".row.apart", title, h(".row", buttons)), progress, h("p.error", run.error));
  async function follow() {
    const now = signal.aborted ? null : await get(path).catch(() => ({}));
    if (now?.status !== "running") return signal.aborted || refresh();
    progress.value = now.done;
    setTimeout(follow, 700);
  }
  if (isRunning) {
    follow();
    return head;
  }
  const charts = [chart(run, "loss", "Loss", (value) => +value.toFixed(3)), chart(run, "exact_match", "Exact match", percent, 1)].filter(Boolean);
  return h(".stack", head, charts.length ? h(".columns", charts) : null, scores(run), changedRows(run));
}

export async function evaluations({ item, refresh, signal }) {
  const runs = (await get("admin/evals")).data;
  const heading = h(".row.apart", h("h1", "Evaluations"), action("New evaluation", startRun, "primary"));
  if (!runs.length) {
    return [heading, empty("No evaluations yet", h("p", "Score every checkpoint on held-out rows, here or with:"), h("pre", "adapter-hub eval heldout.jsonl --models 'NAME@*,base'"))];
  }
  const run = await get(`admin/evals/${encodeURIComponent(item || runs[0].id)}`);
  const items = runs.map(({ id, data, status, models, created_at }) => ({
    id,
    lines: [h(".row.apart", h("strong", data.filename), badge(status, TONES[status])), h("small", `${models.length} models, ${when(created_at)}`)],
  }));
  return [heading, h(".split", sideList("Runs", "evaluations", items, run.id), details(run, refresh, signal))];
}
