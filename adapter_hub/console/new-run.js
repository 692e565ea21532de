import { change, get, runPath, servable, upload } from "./api.js";
import { dialog, numberField, refresh } from "./controls.js";
import { field, h, link, select } from "./dom.js";
import { choose, dropBox } from "./files.js";
import { baseNames, modelPicker } from "./picker.js";

function asBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () =>
      reject(new Error(`${file.name} has changed or moved since you chose it. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

function baselines(adapters, bases) {
  const versions = adapters.flatMap(({ name, versions: all, current }) =>
    all.map(({ version }) => [
      `${name}@${version}`,
      `${name}@${version}${version === current ? " (current)" : ""}`,
    ]),
  );
  return [["", "the base if it is chosen, or else the first"], ...bases, ...versions, "none"];
}

export async function newRun() {
  const [adapters, bases] = await Promise.all([servable(), get("admin/status").then(baseNames)]);
  const names = adapters.map(({ name }) => `${name}@*`);
  const [picker, picked] = modelPicker([...names, ...bases], [names[0], "base"]);
  const data = h("input", { name: "data", type: "file", required: true });
  const progress = h("progress", { hidden: true, "aria-label": "Sending the data" });
  function receive(files) {
    if (files.length > 1) throw new Error("An evaluation takes one data file. Drop just that one.");
    choose(data, files);
  }
  async function submit({ baseline, tokens, samples, temperature }, signal) {
    const [[file], models] = [data.files, picked()];
    if (!models.length) throw new Error("Choose at least one model.");
    const body = JSON.stringify({
      models,
      baseline: baseline.value || null,
      max_tokens: tokens.readNumber(),
      samples: samples.readNumber(),
      temperature: temperature.readNumber(),
      filename: file.name,
      data_base64: await asBase64(file),
    });
    const undo = ({ id }) => change("DELETE", runPath(id));
    const run = await upload("admin/evals", body, { signal, progress, undo }).catch((error) => {
      if (error.status !== 413) throw error;
      throw new Error(`${file.name} is too large. Evaluate a sample of it. ${error.message}`);
    });
    return () => refresh(link("evaluations", run.id));
  }
  const content = [
    dropBox(receive, field("Data: drop or choose JSON Lines, JSON or CSV", data)),
    picker,
    h("small", "NAME@* is every version."),
    field("Baseline", select("baseline", baselines(adapters, bases))),
    numberField("Most tokens for each reply", { name: "tokens", value: 256, min: 0, whole: true }),
    h("small", "0 measures loss alone."),
    h(
      ".panes",
      numberField("Samples of each row", {
        name: "samples",
        value: 1,
        min: 1,
        max: 128,
        whole: true,
      }),
      numberField("Temperature", {
        name: "temperature",
        min: 0,
        max: 100,
        placeholder: "0, or 0.8 for several",
      }),
    ),
    progress,
  ];
  dialog({ title: "New evaluation", content, label: "Start", submit, cancellable: true });
}
