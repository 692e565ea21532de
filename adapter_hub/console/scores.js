// A stopped run's curves and table.

import { lineChart } from "./chart.js";
import { action } from "./controls.js";
import { badge, h, subject, table } from "./dom.js";
import { confirmPromotion } from "./promote.js";

const percent = (rate) => `${+(rate * 100).toFixed(rate > 0.99 || Math.abs(rate) < 0.01 ? 3 : 0)}%`;
export const fixed = (value) => value.toFixed(3);

export function lowestLoss({ models }) {
  const measured = Object.keys(models).filter((name) => models[name].loss !== null);
  return measured.length > 1 ? measured.sort((a, b) => models[a].loss - models[b].loss)[0] : null;
}

function chart(run, metric, title, format, top) {
  const measured = Object.entries(run.models).filter(([, model]) => model[metric] !== null);
  const stepped = Map.groupBy(
    measured.filter(([, model]) => model.step !== null),
    ([, model]) => model.reference.split("@")[0],
  );
  if (!stepped.size) return null;
  const point = ([name, model]) => ({
    x: model.step,
    y: model[metric],
    label: `${name}: ${format(model[metric])}`,
  });
  const series = [...stepped.values()].map((own) => ({
    points: own.map(point).sort((a, b) => a.x - b.x),
  }));
  const levels = measured
    .filter(([, model]) => model.step === null)
    .map(([label, model]) => ({ y: model[metric], label }));
  const legend = [...stepped.keys()].map((name, index) =>
    h(`span.series-${index % 4}`, `● ${name}`),
  );
  return h(
    "section.card",
    h(".row.apart", h("h2", title), h(".row", legend)),
    lineChart({ title, series, levels, xLabel: "training step", format, top }),
  );
}

export function curves(run) {
  const charts = [
    chart(run, "loss", "Loss", (value) => +value.toFixed(3)),
    chart(run, "exact_match", "Exact match", percent, 1),
  ];
  return charts.some(Boolean) && h(".columns", charts);
}

/** `better` is the sign of an improvement, for a metric that shows its interval. */
function metricCell(model, metric, format, better) {
  if (model[metric] === null) return "–";
  const versus = better && model.versus_baseline?.[metric];
  if (!versus) return format(model[metric]);
  const signed = (value) => (value > 0 ? "+" : "") + format(value);
  const direction = versus.difference * better > 0 ? "good" : "bad";
  const tone = versus.low * versus.high <= 0 ? "plain" : direction;
  return [
    format(model[metric]),
    " ",
    h(`small.${tone}`, `[${signed(versus.low)}, ${signed(versus.high)}]`),
  ];
}

/** Promote is offered only for the very weights that the run measured. */
function standing(name, model, adapters) {
  if (!model.digest) return null;
  const adapter = adapters.find((one) => one.name === model.reference.split("@")[0]);
  const version = adapter?.versions.find(
    ({ version, digest }) =>
      digest === model.digest && `${adapter.name}@${version}` === model.reference,
  );
  if (!version) return badge("deleted", "bad");
  if (version.version === adapter.current) return badge("current", "accent");
  const differs = (key) =>
    JSON.stringify(model.settings[key]) !== JSON.stringify(adapter.settings[key]);
  const changed = Object.keys(model.settings).filter(differs);
  const warning =
    changed.length > 0 && `These settings have changed since the run: ${changed.join(", ")}.`;
  return action("Promote", () => confirmPromotion(adapter, version, { warning }), {
    name: `Promote ${name}`,
  });
}

export function scores(run, adapters, baselineField) {
  const best = lowestLoss(run);
  const label = (name, { reference, digest }) => [
    digest && reference !== name ? `${name} (${reference})` : name,
    name === best && badge("lowest loss", "good"),
    name === run.baseline && badge("baseline"),
  ];
  const rows = Object.entries(run.models).map(([name, model]) => [
    subject(label(name, model), standing(name, model, adapters)),
    model.step ?? "–",
    metricCell(model, "loss", fixed, -1),
    metricCell(model, "exact_match", percent, 1),
    metricCell(model, "json_valid", percent),
    metricCell(model, "truncated", percent),
    model.tokens_per_second?.toFixed(0) ?? "–",
  ]);
  const intervals = run.baseline
    ? `In brackets: the 95% interval of the difference from ${run.baseline}. `
    : "";
  return h(
    "section.card",
    h(".row.apart", h("h2", "Scores"), baselineField),
    table(["Model", "Step", "Loss", "Exact match", "Valid JSON", "Cut", "Tokens/s"], rows),
    h("small", `${intervals}Valid JSON counts the rows that expect it.`),
  );
}
