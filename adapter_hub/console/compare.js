import { call, events, servable } from "./api.js";
import { action, empty, field, fill, form, h, tick } from "./dom.js";

const draft = { prompt: "", system: "", temperature: 0, max_tokens: 128, models: null }; // kept between visits

export function modelPicker(names, chosen) {
  const ticks = names.map((name) => tick(name, { name: "models", value: name, checked: chosen.includes(name) }));
  const element = h("fieldset", h("legend", "Models"), h(".row", ticks));
  function picked() {
    const models = [...element.querySelectorAll(":checked")].map((box) => box.value);
    if (!models.length) throw new Error("Choose at least one model.");
    return models;
  }
  return [element, picked];
}

function column(model, request, signal) {
  const [thought, answer, figures] = [h("span.thought"), h("span"), h("small", "Waiting…")];
  const [problem, prompt, ran] = [h("p.error", { role: "alert" }), h("pre"), h("small.mono")];
  const body = { ...request, model };
  async function ontoggle() {
    const rendered = await call("POST", "apply-template", body).catch((error) => ({ prompt: error.message }));
    prompt.textContent = rendered.prompt;
  }
  async function stream() {
    for await (const { choices: [choice], adapter, timings } of events("v1/chat/completions", body, signal)) {
      ran.textContent = adapter ? `@${adapter.version} ${adapter.digest.slice(0, 12)}` : "no adapter";
      thought.append(choice.delta.reasoning_content ?? "");
      if (choice.delta.content && thought.textContent && !answer.textContent) thought.append("\n\n");
      answer.append(choice.delta.content ?? "");
      const cut = choice.finish_reason === "length" ? ", cut at the limit" : "";
      figures.textContent = timings ? `${timings.predicted_n} tokens, ${timings.predicted_per_second.toFixed(0)} a second${cut}` : "Writing…";
    }
  }
  stream().catch((error) => {
    figures.textContent = signal.aborted ? "Stopped" : "";
    problem.textContent = signal.aborted ? "" : error.message;
  });
  const rendered = h("details", { ontoggle }, h("summary", "Rendered prompt"), prompt);
  return h("section.card", { "aria-label": model }, h(".row.apart", h("h2", model), ran), h("pre.answer", thought, answer), problem, figures, rendered);
}

export async function compare({ signal, status }) {
  const adapters = await servable();
  const current = adapters.filter((adapter) => adapter.current).map((adapter) => adapter.name);
  const others = adapters.flatMap(({ name, versions, current: now }) => versions.filter((v) => v.version !== now).map((v) => `${name}@${v.version}`));
  const bases = ["base", ...status.bases.slice(1).map((base) => base.name)];
  const [picker, picked] = modelPicker([...current, ...bases, ...others], draft.models ?? [...current.slice(0, 2), "base"]);
  const results = h(".columns", empty("One prompt, several models", h("p", "Their replies stream here side by side, from one batch.")));
  let running = new AbortController();
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.target.form.requestSubmit();
  const controls = [
    picker,
    field("Prompt", h("textarea", { name: "prompt", rows: 3, required: true, value: draft.prompt, onkeydown })),
    h(
      ".fields",
      field("System prompt", h("input", { name: "system", value: draft.system, placeholder: "the model's own" })),
      field("Temperature", h("input", { name: "temperature", type: "number", min: 0, step: "any", value: draft.temperature })),
      field("Most tokens", h("input", { name: "max_tokens", type: "number", min: 1, required: true, value: draft.max_tokens })),
    ),
  ];
  const buttons = [h("button.primary", "Send"), action("Stop", () => running.abort()), h("small", "Ctrl+Enter sends")];
  const ask = form(controls, buttons, ({ prompt, system, temperature, max_tokens }) => {
    Object.assign(draft, { models: picked(), prompt: prompt.value, system: system.value, temperature: +temperature.value, max_tokens: +max_tokens.value });
    running.abort();
    running = new AbortController();
    const messages = [...(draft.system ? [{ role: "system", content: draft.system }] : []), { role: "user", content: draft.prompt }];
    const request = { messages, temperature: draft.temperature, max_tokens: draft.max_tokens };
    fill(results, draft.models.map((model) => column(model, request, AbortSignal.any([signal, running.signal]))));
  });
  return [h("h1", "Compare"), h(".card", ask), results];
}
