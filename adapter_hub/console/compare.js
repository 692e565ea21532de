import { ApiError, events, forPeople, servable } from "./api.js";
import { action, form, numberField } from "./controls.js";
import { empty, field, fill, h, heading } from "./dom.js";
import { chosenImages, imagePicker } from "./images.js";
import { baseNames, modelPicker } from "./picker.js";

const MOST_MODELS = 64;

// What is typed and what was answered outlive a visit to another page.
const draft = { prompt: "", system: "", temperature: "0", max_tokens: "128", models: null };
const results = h(
  ".columns.replies",
  empty(
    "One prompt, several models",
    h("p", "Their replies stream here side by side, from one batch."),
  ),
);
let running = new AbortController();

function column(model) {
  const [thought, answer, figures] = [h("span.thought"), h("span"), h("small", "Waiting…")];
  const [problem, prompt, ran] = [h("p.error", { role: "alert" }), h("pre"), h("small.mono")];
  let hasEnded = false;
  function end(note, failure = "") {
    if (hasEnded) return;
    hasEnded = true;
    figures.textContent = note;
    problem.textContent = failure;
  }
  function take({
    adapter,
    prompt: rendered,
    reasoning,
    content,
    finish_reason,
    timings,
    message,
  }) {
    if (finish_reason === "error") return end("", forPeople(message));
    if (finish_reason) {
      const cut = finish_reason === "length" ? ", cut at the limit" : "";
      return end(
        `${timings.predicted_n} tokens, ${timings.predicted_per_second.toFixed(0)} a second${cut}`,
      );
    }
    if (rendered !== undefined) {
      prompt.textContent = rendered;
      ran.textContent = adapter
        ? `@${adapter.version} ${adapter.digest.slice(0, 12)}`
        : "no adapter";
      return;
    }
    figures.textContent = "Writing…";
    if (content && thought.textContent && !answer.textContent) thought.append("\n\n");
    (content ? answer : thought).append(content ?? reasoning ?? "");
  }
  const element = h(
    "section.card",
    { "aria-label": model },
    h(".row.apart", h("h2", model), ran),
    h("pre.answer", thought, answer),
    problem,
    figures,
    h("details", h("summary", "Rendered prompt"), prompt),
  );
  return { element, take, end };
}

async function stream(request, signal) {
  const columns = request.models.map(column);
  fill(
    results,
    columns.map(({ element }) => element),
  );
  if (results.getBoundingClientRect().top > innerHeight - 160)
    results.scrollIntoView({ block: "start" });
  let failure =
    "The hub stopped before this reply ended. Check that it is running, and send again.";
  try {
    for await (const event of events("admin/compare", request, signal))
      columns[event.index].take(event);
  } catch (error) {
    if (error instanceof ApiError) failure = error.message;
  }
  for (const { end } of columns) signal.aborted ? end("Stopped") : end("", failure);
}

async function send({ prompt, system, temperature, max_tokens }, models) {
  if (!models.length || models.length > MOST_MODELS)
    throw new Error(`Choose from 1 to ${MOST_MODELS} models.`);
  const request = {
    models,
    prompt: prompt.value,
    system: system.value,
    temperature: temperature.readNumber(),
    max_tokens: max_tokens.readNumber(),
    images: await chosenImages(),
  };
  running.abort();
  running = new AbortController();
  return stream(request, running.signal);
}

function sendOnControlEnter(event) {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form.requestSubmit();
}

export async function compare({ status }) {
  const adapters = await servable();
  const current = adapters.filter((adapter) => adapter.current).map((adapter) => adapter.name);
  const others = adapters.flatMap(({ name, versions, current: now }) =>
    versions.filter(({ version }) => version !== now).map(({ version }) => `${name}@${version}`),
  );
  const names = [...current, ...baseNames(status), ...others];
  const [picker, picked] = modelPicker(names, draft.models ?? [...current.slice(0, 2), "base"]);
  const prompt = h("textarea", { name: "prompt", rows: 3, required: true, value: draft.prompt });
  prompt.addEventListener("keydown", sendOnControlEnter);
  const controls = [
    picker,
    field("Prompt", prompt),
    status.bases.some((base) => base.takes_images) && imagePicker(),
    h(
      ".fields",
      h(
        ".double",
        field(
          "System prompt",
          h("input", { name: "system", value: draft.system, placeholder: "the model's own" }),
        ),
      ),
      numberField("Temperature", {
        name: "temperature",
        value: draft.temperature,
        min: 0,
        max: 100,
        placeholder: "the model's own",
      }),
      numberField("Most tokens", {
        name: "max_tokens",
        value: draft.max_tokens,
        min: 1,
        whole: true,
      }),
    ),
  ];
  const buttons = [
    h("button.primary", "Send"),
    action("Stop", () => running.abort()),
    h("small", "Ctrl+Enter sends"),
  ];
  const ask = form(controls, buttons, (fields) => send(fields, picked()));
  ask.oninput = ({ target }) => {
    draft[target.name] = target.name === "models" ? picked() : target.value;
  };
  return [heading("Compare"), h(".card", ask), results];
}
