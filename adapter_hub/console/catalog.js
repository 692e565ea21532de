import { addAdapter } from "./add.js";
import { aliases, sharesOf } from "./aliases.js";
import { adapterPath, change, download, get } from "./api.js";
import { action, dialog, notify, refresh } from "./controls.js";
import {
  badge,
  bytes,
  count,
  empty,
  facts,
  h,
  heading,
  link,
  sideList,
  subject,
  table,
  when,
} from "./dom.js";
import { confirmPromotion, confirmRollback, versionOf } from "./promote.js";
import { settings } from "./settings.js";

const PAGE = 200;
let versionsShown = PAGE;

function state(adapter) {
  if (!adapter.base) return badge("for another base", "bad");
  return adapter.resident ? badge("on the device", "good") : badge("on disk");
}

function report({ version, report: proof }) {
  const { format, probe } = proof;
  const trainedOn = proof.trained_precision ?? "a precision that is not recorded";
  const ends = Object.entries(format.end_tokens).map(([token, origin]) => `${token} (${origin})`);
  const template = format.template_from
    ? `template from the ${format.template_from}`
    : "no template";
  const [shift, divergence] = [probe.max_logit_shift, probe.kl_divergence].map((value) =>
    value.toPrecision(3),
  );
  return h(
    "section.card",
    h("h2", `Registration report for version ${version}`),
    proof.warnings.map((warning) => h("p.warning", warning)),
    facts({
      Tensors: `${proof.tensors_applied} applied of ${proof.tensors_found} found`,
      "Rank and scale": `${proof.ranks.join(", ")} at ${proof.scales.join(", ")}`,
      "Blend of": proof.blend?.map((one) => `${one.name}@${one.version}=${one.weight}`).join(", "),
      Modules: proof.modules.join(", "),
      Features: proof.features.join(", "),
      "Trained on": `${proof.trained_on ?? "not recorded"} (name: ${proof.base_match})`,
      Precision: proof.precision && `proved in ${proof.precision}; trained on ${trainedOn}`,
      "Files used": proof.files?.used.join(", "),
      "Files not used": proof.files?.unused.join(", "),
      Format: `tokenizer from the ${format.tokenizer_from}; ${template}`,
      "End tokens": ends.join(", "),
      Think: `${format.think} (${format.think_from})`,
      Probe: `moves a logit by up to ${shift}; KL ${divergence}`,
    }),
  );
}

function versionRow(adapter, entry) {
  const { version, step, digest, size, created_at, resident } = entry;
  const isCurrent = version === adapter.current;
  const href = link("catalog", `${adapter.name}@${version}`);
  const promote = action("Promote", () => confirmPromotion(adapter, entry), {
    name: `Promote version ${version}`,
  });
  const names = Object.keys(adapter.aliases).filter(
    (alias) => (adapter.aliases[alias] ?? adapter.current) === version,
  );
  return [
    subject(h("a", { href }, `@${version}`), isCurrent ? badge("current", "accent") : promote),
    step ?? "–",
    h("code", digest.slice(0, 12)),
    bytes(size),
    when(created_at),
    h(
      ".row",
      state({ base: entry.base, resident }),
      [...names, ...sharesOf(adapter, version)].map((alias) => badge(alias)),
    ),
  ];
}

function versions(adapter) {
  const rows = adapter.versions.toReversed().map((entry) => versionRow(adapter, entry));
  const history = adapter.history
    .toReversed()
    .map(({ version, action: by, at }) => [when(at), version ? `@${version}` : "none", by]);
  const unlisted = adapter.version_count - rows.length;
  function showMore() {
    versionsShown += PAGE;
    refresh();
  }
  return h(
    "section.card",
    h("h2", "Versions"),
    table(["Version", "Step", "Digest", "Size", "Added", "State"], rows),
    unlisted > 0 &&
      h(
        ".row",
        action("Show more", showMore),
        h("small", `${count(unlisted, "older version")} not shown`),
      ),
    history.length > 0 &&
      h(
        "details",
        h("summary", "Who was current when"),
        table(["Since", "Current", "By"], history),
      ),
  );
}

function confirmDeletion(adapter) {
  const { name, current, version_count } = adapter;
  async function submit() {
    const expect = {
      current,
      current_digest: versionOf(adapter, current)?.digest ?? null,
      version_count,
    };
    await change("DELETE", adapterPath(name), { expect });
    notify(`Deleted ${name}.`);
    return () => refresh("#catalog");
  }
  const served = current ? `${name}@${current} will no longer be served. ` : "";
  const content = h(
    "p",
    `${served}Its ${count(version_count, "version")} and any aliases go too. This cannot be undone.`,
  );
  dialog({ title: `Delete ${name}?`, content, label: "Delete for good", submit, kind: "danger" });
}

function overview(adapter) {
  const { name, version, rollback_to } = adapter;
  const shown = `${name}@${version}`;
  async function rollBack() {
    const target =
      versionOf(adapter, rollback_to) ??
      (await get(adapterPath(`${name}@${rollback_to}`)).then((one) => versionOf(one, rollback_to)));
    confirmRollback(adapter, target);
  }
  const buttons = [
    rollback_to && action("Roll back", rollBack),
    version &&
      action(`Export @${version}`, () => download(adapterPath(shown, "/export"), `${shown}.zip`)),
    action("Delete", () => confirmDeletion(adapter), { kind: "danger" }),
  ];
  const title = h(
    ".row",
    h("h2", name),
    state(adapter),
    adapter.settings.pinned && badge("pinned", "accent"),
  );
  return h(".card", h(".row.apart", title, h(".row", buttons)));
}

function details(model, targets) {
  if (!model.versions.length) {
    const title = h(".card", h(".row", h("h2", "base"), h("small", model.base)));
    return h(".stack", title, aliases(model, targets), settings(model));
  }
  return h(
    ".stack",
    overview(model),
    versions(model),
    aliases(model, targets),
    model.report && report(model),
    settings(model),
  );
}

function listEntry(adapter) {
  const current = adapter.current ? `@${adapter.current} current` : "none current";
  const summary = h("small", `${current}, of ${adapter.version_count}`);
  return {
    id: adapter.name,
    lines: [h("strong", adapter.name), h(".row.apart", summary, state(adapter))],
  };
}

export async function catalog({ item, status }) {
  const adapters = (await get("admin/adapters?limit=1")).data;
  const title = heading("Catalog", action("Add adapter", addAdapter, { kind: "primary" }));
  if (!adapters.length && !item) {
    const advice = h("p", "Add one by its path, drop its folder or zip on this page, or run:");
    return [title, empty("No adapters yet", advice, h("pre", "adapter-hub add NAME FOLDER"))];
  }
  const [chosen, targets] = await Promise.all([
    get(adapterPath(item || adapters[0].name, `?limit=${versionsShown}`)),
    get("admin/aliases"),
  ]);
  const base = { id: "base", lines: [h("strong", "base"), h("small", status.bases[0].name)] };
  const list = sideList("Models", "catalog", [...adapters.map(listEntry), base], chosen.name);
  // A further base also calls itself "base", which as a reference is the first one.
  const isFurtherBase = !chosen.versions.length && chosen.base !== status.bases[0].name;
  return [
    title,
    h(".split", list, details(isFurtherBase ? { ...chosen, name: chosen.base } : chosen, targets)),
  ];
}
