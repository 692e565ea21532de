import { adapterPath, change } from "./api.js";
import { action, dialog, form, notify, numberField, refresh } from "./controls.js";
import { field, h, select, tick } from "./dom.js";

const NUMBERS = {
  temperature: { label: "Temperature", min: 0, max: 100 },
  top_p: { label: "Top p", min: 0, max: 1 },
  max_tokens: { label: "Most tokens", min: 1, whole: true },
  record_days: { label: "Days to keep traffic", min: 0.001, max: 36500 },
  keep_versions: { label: "Versions to keep", min: 1, whole: true, placeholder: "all" },
};
const USUAL_DAYS = 30;
const TEXTS = {
  system: "System prompt, for requests that have none",
  prefill: "Prefill: exact text that replaces the think policy",
};
const SWITCHES = {
  strip: "Strip white space around replies",
  pinned: "Keep on the device",
  allow_control_tokens: "Allow typed control tokens",
  record: "Record prompts and replies",
};

// Unsaved edits outlive a redraw. By model and setting: what is typed, and the value that it replaces.
const drafts = new Map();

const stateOf = (control) => (control.type === "checkbox" ? "checked" : "value");
const toSetting = (control) =>
  control.readNumber ? control.readNumber() : control[stateOf(control)] || null;

function controls(now, hasVersions) {
  const number = ([name, { label, ...limits }]) =>
    numberField(label, { name, value: now[name], placeholder: "default", ...limits });
  const text = ([name, label]) =>
    h(".wide", field(label, h("textarea", { name, rows: 2, value: now[name] ?? "" })));
  return [
    h(
      ".fields",
      field("Think policy", select("think", ["auto", "empty", "native"], now.think)),
      Object.entries(NUMBERS)
        .filter(([name]) => hasVersions || name !== "keep_versions")
        .map(number),
      Object.entries(TEXTS).map(text),
    ),
    h(
      ".row",
      Object.entries(SWITCHES).map(([name, label]) => tick(label, { name, checked: now[name] })),
    ),
  ];
}

function lossesOf({ settings: now, version_count }, { keep_versions, record_days }) {
  return [
    keep_versions > 0 &&
      keep_versions < version_count &&
      `Versions before the newest ${keep_versions} will be deleted, unless they are current, aliased or in use.`,
    record_days !== undefined &&
      (record_days ?? USUAL_DAYS) < now.record_days &&
      `Recorded replies older than ${record_days ?? USUAL_DAYS} days will be deleted.`,
  ].filter(Boolean);
}

function confirmReset({ name, settings: now }, draft) {
  async function submit() {
    await change("PATCH", adapterPath(name), { body: { reset: true }, expect: { settings: now } });
    draft.clear();
    notify(`The settings of ${name} are back to their defaults.`);
  }
  const content = h(
    "p",
    "Every setting goes back to its default, including those that this page does not show, such as a chat template or stop strings. ",
    lossesOf({ settings: now }, { record_days: null }),
  );
  dialog({
    title: `Reset the settings of ${name}?`,
    content,
    label: "Reset them",
    submit,
    kind: "danger",
  });
}

export function settings(model) {
  const { name, settings: now } = model;
  const identity = `${name} ${model.created_at}`;
  const draft = drafts.get(identity) ?? drafts.set(identity, new Map()).get(identity);
  const unsaved = h("small.warn", { hidden: !draft.size }, "Not saved yet");

  async function save(fields) {
    if (!draft.size) return notify("No setting has been edited.");
    const edited = [...draft];
    const body = Object.fromEntries(edited.map(([key]) => [key, toSetting(fields[key])]));
    const expect = { settings: Object.fromEntries(edited.map(([key, { was }]) => [key, was])) };
    const losses = lossesOf(model, body);
    if (!losses.length) return send(edited, body, expect);
    const submit = async () => {
      await send(edited, body, expect);
      return () => {};
    };
    const content = h("p", `${losses.join(" ")} This cannot be undone.`);
    dialog({
      title: "Save and delete?",
      content,
      label: "Save and delete",
      submit,
      kind: "danger",
    });
  }
  async function send(edited, body, expect) {
    const saved = await change("PATCH", adapterPath(name), { body, expect }).catch((error) => {
      throw error.status === 409
        ? new Error(`${error.message} Discard edits shows what is saved.`)
        : error;
    });
    for (const [key, edit] of edited) {
      if (draft.get(key) === edit) draft.delete(key);
      else if (draft.has(key)) draft.get(key).was = saved.settings[key]; // typed on while it was saved
    }
    notify("Settings saved.");
    refresh();
  }
  function discard() {
    draft.clear();
    refresh();
  }
  const buttons = [
    h("button.primary", "Save settings"),
    action("Discard edits", discard),
    action("Reset to defaults", () => confirmReset(model, draft)),
    unsaved,
  ];
  const element = form(
    [h("h2", "Settings"), controls(now, model.versions.length > 0)],
    buttons,
    save,
  );
  for (const control of element.querySelectorAll("[name]")) {
    const [key, state] = [control.name, stateOf(control)];
    const saved = control[state];
    control[state] = draft.get(key)?.typed ?? saved;
    control.oninput = () => {
      if (control[state] === saved) draft.delete(key);
      else draft.set(key, { was: now[key], ...draft.get(key), typed: control[state] });
      unsaved.hidden = !draft.size;
    };
  }
  return h("section.card", element);
}
