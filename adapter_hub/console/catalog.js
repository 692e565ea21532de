import { adapterPath, call, download, get } from "./api.js";
import { action, badge, bytes, dialog, empty, facts, field, form, h, link, notify, select, sideList, table, tick, when } from "./dom.js";

const NUMBERS = { temperature: "Temperature", top_p: "Top p", max_tokens: "Most tokens" };
const SWITCHES = { strip: "Strip white space around replies", pinned: "Keep on the device", allow_control_tokens: "Allow typed control tokens" };

export function addAdapter(refresh, dropped) {
  const open = document.querySelector("dialog[open] input[name=archive]");
  const archive = open ?? h("input", { name: "archive", type: "file", accept: ".zip,.tar,.gz,.tgz" });
  if (!open) {
    const progress = h("progress", { hidden: true, "aria-label": "Registering" });
    archive.onchange = () => (archive.form.elements.name.value ||= archive.files[0]?.name.replace(/\.(zip|tar|tgz|tar\.gz)$/, "") ?? "");
    const controls = [
      field("Name, as requests will give it", h("input", { name: "name", required: true, autocomplete: "off" })),
      field("Folder on the server", h("input", { name: "path", placeholder: "runs/cricket" })),
      h(".drop", field("Or drop a zip here", archive)),
      field("From a training run, take", select("checkpoints", ["the final save", "last", "best", "all"])),
      progress,
    ];
    dialog("Add an adapter", controls, "Add", async ({ name, path, checkpoints }) => {
      const body = new FormData();
      body.set("settings", JSON.stringify({ name: name.value, path: path.value || null, checkpoints: checkpoints.selectedIndex ? checkpoints.value : null }));
      for (const file of archive.files) body.append("file", file);
      progress.hidden = false;
      const record = await call("POST", "admin/adapters", body).finally(() => (progress.hidden = true));
      notify(record.added.length ? `Added ${record.name}@${record.added.join(", @")}.` : "That content was already registered.");
      location.hash = link("catalog", record.name);
      refresh();
    });
  }
  if (dropped) Object.assign(archive, { files: dropped }).onchange();
}

function state(adapter) {
  if (!adapter.base) return badge("for another base", "bad");
  return adapter.resident ? badge("on the device", "good") : badge("on disk");
}

function report({ version, report: proof }) {
  const { format, probe } = proof;
  const ends = Object.entries(format.end_tokens).map(([token, origin]) => `${token} (${origin})`);
  return h(
    "section.card",
    h("h2", `Registration report for version ${version}`),
    proof.warnings.map((warning) => h("p.warning", warning)),
    facts({
      Tensors: `${proof.tensors_applied} applied of ${proof.tensors_found} found`,
      "Rank and scale": `${proof.ranks.join(", ")} at ${proof.scales.join(", ")}`,
      Modules: proof.modules.join(", "),
      Features: proof.features.join(", "),
      "Trained on": `${proof.trained_on ?? "not recorded"} (name: ${proof.base_match})`,
      Format: `tokenizer from the ${format.tokenizer_from}; ${format.template_from ? `template from the ${format.template_from}` : "no template"}`,
      "End tokens": ends.join(", "),
      Think: `${format.think} (${format.think_from})`,
      Probe: `moves a logit by up to ${probe.max_logit_shift.toPrecision(3)}; KL ${probe.kl_divergence.toPrecision(3)}`,
    }),
  );
}

function versions(adapter, change) {
  const rows = adapter.versions.toReversed().map(({ version, step, digest, size, created_at, resident }) => {
    const reference = `${adapter.name}@${version}`;
    const isCurrent = version === adapter.current;
    const aliases = Object.keys(adapter.aliases).filter((alias) => (adapter.aliases[alias] ?? adapter.current) === version);
    const marks = [isCurrent && badge("current", "accent"), resident && badge("on the device", "good"), aliases.map((alias) => badge(alias))];
    const promote = action("Promote", () => change("POST", adapterPath(reference, "/promote"), `${reference} is current.`));
    promote.ariaLabel = `Promote version ${version}`;
    return [h("a", { href: link("catalog", reference) }, `@${version}`), step ?? "–", h("code", digest.slice(0, 12)), bytes(size), when(created_at), h(".row", marks), !isCurrent && promote];
  });
  const history = adapter.history.toReversed().map(({ version, action: by, at }) => [when(at), version ? `@${version}` : "none", by]);
  return h(
    "section.card",
    h("h2", "Versions"),
    table(["Version", "Step", "Digest", "Size", "Added", "State", ""], rows),
    h("details", h("summary", "Who was current when"), table(["Since", "Current", "By"], history)),
  );
}

function settings({ name, settings: now }) {
  const number = (key) => h("input", { name: key, type: "number", step: "any", value: now[key] ?? "", placeholder: "default" });
  const text = (key, label) => h(".wide", field(label, h("textarea", { name: key, rows: 2, value: now[key] ?? "" })));
  const controls = [
    h("h2", "Settings"),
    h(
      ".fields",
      field("Think policy", select("think", ["auto", "empty", "native"], now.think)),
      Object.entries(NUMBERS).map(([key, label]) => field(label, number(key))),
      text("system", "System prompt, for requests that have none"),
      text("prefill", "Prefill: exact text that replaces the think policy"),
    ),
    h(".row", Object.entries(SWITCHES).map(([key, label]) => tick(label, { name: key, checked: now[key] }))),
  ];
  return h("section.card", form(controls, h("button.primary", "Save settings"), async (fields) => {
    const changes = { think: fields.think.value };
    for (const key of ["system", "prefill"]) if (fields[key].value !== (now[key] ?? "")) changes[key] = fields[key].value || null;
    for (const key in NUMBERS) changes[key] = fields[key].value === "" ? null : Number(fields[key].value);
    for (const key in SWITCHES) changes[key] = fields[key].checked;
    now = (await call("PATCH", adapterPath(name), changes)).settings;
    notify("Settings saved.");
  }));
}

function details(adapter, refresh) {
  const { name } = adapter;
  async function change(method, path, done, body) {
    await call(method, path, body);
    notify(done);
    await refresh();
  }
  const aliasFields = () => [
    field("Alias", h("input", { name: "alias", required: true, placeholder: `${name}@prod` })),
    field("Target", select("target", [name, ...adapter.versions.map(({ version }) => `${name}@${version}`)])),
  ];
  const setAlias = ({ alias, target }) => change("PUT", `admin/aliases/${encodeURIComponent(alias.value)}`, "Alias set.", { target: target.value });
  async function remove() {
    await call("DELETE", adapterPath(name));
    notify(`Deleted ${name}.`);
    location.hash = "#catalog";
    await refresh();
  }
  const buttons = [
    action("Roll back", () => change("POST", adapterPath(name, "/rollback"), "Rolled back.")),
    action("Set alias", () => dialog("Set or move an alias", aliasFields(), "Set", setAlias)),
    adapter.version && action("Export", () => download(adapterPath(`${name}@${adapter.version}`, "/export"), `${name}.zip`)),
    action("Delete", () => dialog(`Delete ${name}?`, h("p", "All its versions and aliases go too. This cannot be undone."), "Delete for good", remove, "danger").querySelector("[type=button]").focus(), "danger"),
  ];
  return h(
    ".stack",
    h(".card", h(".row.apart", h(".row", h("h2", name), state(adapter), adapter.settings.pinned && badge("pinned", "accent")), h(".row", buttons))),
    versions(adapter, change),
    adapter.report && report(adapter),
    settings(adapter),
  );
}

export async function catalog({ item, refresh }) {
  const adapters = (await get("admin/adapters")).data;
  const heading = h(".row.apart", h("h1", "Catalog"), action("Add adapter", () => addAdapter(refresh), "primary"));
  if (!adapters.length) {
    return [heading, empty("No adapters yet", h("p", "Add one by its path, drop a zip on this page, or run:"), h("pre", "adapter-hub add NAME FOLDER"))];
  }
  const chosen = await get(adapterPath(item || adapters[0].name));
  const items = adapters.map((adapter) => ({
    id: adapter.name,
    lines: [h("strong", adapter.name), h(".row.apart", h("small", `${adapter.current ? `@${adapter.current}` : "none current"} of ${adapter.versions.length}`), state(adapter))],
  }));
  return [heading, h(".split", sideList("Adapters", "catalog", items, chosen.name), details(chosen, refresh))];
}
