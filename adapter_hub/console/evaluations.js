import { change, get, runPath } from "./api.js";
import { action, dialog, notify, refresh } from "./controls.js";
import { badge, count, empty, field, h, heading, select, sideList, when } from "./dom.js";
import { newRun } from "./new-run.js";
import { polled } from "./poll.js";
import { rows } from "./rows.js";
import { curves, scores } from "./scores.js";

const TONES = { done: "good", failed: "bad", running: "accent" };
const views = new Map(); // by run: the baseline and the filter that the user chose

function summary(run, button, ...more) {
  const { filename, rows: size, unused_fields: unused } = run.data;
  const sampling = run.temperature
    ? `${count(run.samples, "sample")} at temperature ${run.temperature}; `
    : "";
  const facts = h(
    "small",
    `${count(size, "row")}; ${sampling}${run.precision ?? "precision not recorded"}`,
  );
  return h(
    ".card",
    h(
      ".row.apart",
      h(".row", h("h2", filename), badge(run.status, TONES[run.status]), facts),
      button,
    ),
    unused.length > 0 && h("small", `Fields that the models were not shown: ${unused.join(", ")}.`),
    run.data.prompts_alone > 0 &&
      h(
        "small",
        `${count(run.data.prompts_alone, "row")} with no expected reply, and so no loss or exact match.`,
      ),
    more,
  );
}

function inProgress(run, signal) {
  const [bar, words] = [h("progress", { "aria-label": "Progress" }), h("small")];
  function draw({ status, stage, checked, done, total, data }) {
    if (status !== "running") return refresh();
    const [verb, value, max] =
      stage === "checking" ? ["Checking rows", checked, data.rows] : ["Scoring", done, total];
    Object.assign(bar, { max, value });
    words.textContent = `${verb}: ${value} of ${max}`;
  }
  async function cancel() {
    await change("POST", runPath(run.id, "/cancel"));
    refresh();
  }
  draw(run);
  return polled(summary(run, action("Cancel run", cancel), bar, words), {
    path: runPath(run.id),
    signal,
    draw,
  });
}

/** A scorer's numbers come after the run has ended, and a series grows. Either draws the page again. */
function redrawOnChange(run, signal) {
  if (signal.aborted) return;
  const state = (one) => one && `${one.status} ${one.total} ${one.scored} ${one.scorer}`;
  const timer = setInterval(async () => {
    const runs = await get("admin/evals", signal).catch(() => null); // stored figures do not go stale
    const isChanged = runs && state(runs.data.find(({ id }) => id === run.id)) !== state(run);
    if (isChanged && !signal.aborted && !document.querySelector("dialog[open]")) refresh();
  }, 3000);
  signal.addEventListener("abort", () => clearInterval(timer));
}

function confirmDeletion({ id, data }) {
  async function submit() {
    await change("DELETE", runPath(id));
    notify(`Deleted the run on ${data.filename}.`);
    return () => refresh("#evaluations");
  }
  const content = h("p", `Its results on ${data.filename} cannot be recovered.`);
  dialog({ title: "Delete this run?", content, label: "Delete for good", submit, kind: "danger" });
}

function partialNote({ compared_rows: compared, data, done }) {
  if (compared === data.rows || !done) return null;
  const figures = compared
    ? `Its figures cover only the ${compared} of ${count(data.rows, "row")} that every model finished.`
    : "No row was finished by every model, so there are no figures to compare.";
  return h("p.warning", `This run did not finish. ${figures}`);
}

async function results(run, view) {
  const adapters = (await get("admin/adapters")).data;
  const baseline = select("baseline", [...Object.keys(run.models), "none"], run.baseline ?? "none");
  baseline.onchange = () => {
    view.baseline = baseline.value;
    refresh();
  };
  const remove = action("Delete", () => confirmDeletion(run), { kind: "danger" });
  return h(
    ".stack",
    summary(run, remove, h("p.error", run.error), partialNote(run)),
    run.compared_rows > 0 && [
      curves(run),
      scores(run, adapters, h(".inline", field("Baseline", baseline))),
    ],
    run.done > 0 && rows(run, view),
  );
}

function listEntry({ id, data, status, models, created_at }) {
  const title = h(".row.apart", h("strong", data.filename), badge(status, TONES[status]));
  return {
    id,
    lines: [title, h("small", `${count(models.length, "model")}, ${when(created_at)}`)],
  };
}

export async function evaluations({ item, signal }) {
  const runs = (await get("admin/evals")).data;
  const title = heading("Evaluations", action("New evaluation", newRun, { kind: "primary" }));
  if (!runs.length && !item) {
    const advice = h(
      "p",
      "Score every checkpoint on held-out rows: drop the file on this page, or run:",
    );
    return [
      title,
      empty(
        "No evaluations yet",
        advice,
        h("pre", "adapter-hub eval heldout.jsonl --models 'NAME@*,base'"),
      ),
    ];
  }
  const id = item || runs[0].id;
  const view = views.get(id) ?? views.set(id, {}).get(id);
  const query = new URLSearchParams({
    baseline: view.baseline ?? "",
    so_far: Boolean(runs.find((one) => one.id === id)?.series),
  });
  const run = await get(runPath(id, `?${query}`));
  if (run.status !== "running") redrawOnChange(run, signal);
  const details =
    run.status === "running"
      ? h(".stack", inProgress(run, signal), run.compared_rows > 0 && curves(run))
      : await results(run, view);
  return [title, h(".split", sideList("Runs", "evaluations", runs.map(listEntry), id), details)];
}
