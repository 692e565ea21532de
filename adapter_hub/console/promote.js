// Changing the current version: named before, guarded by what the page showed, and named after.

import { adapterPath, change } from "./api.js";
import { dialog, notify, refresh } from "./controls.js";
import { h, link } from "./dom.js";

export const versionOf = (adapter, number) =>
  adapter.versions.find(({ version }) => version === number);

function describe(name, { version, step }) {
  return `${name}@${version}${step === null ? "" : ` (step ${step})`}`;
}

function confirmSwitch(adapter, version, { title, label, path, warning }) {
  const { name } = adapter;
  const current = versionOf(adapter, adapter.current);
  const followers = Object.keys(adapter.aliases).filter((alias) => adapter.aliases[alias] === null);
  followers.push(...Object.keys(adapter.splits).filter((alias) => adapter.splits[alias][name] > 0));
  const effect = current ? `will replace ${describe(name, current)}` : "will be served";
  async function submit() {
    const expect = {
      current: adapter.current,
      current_digest: current?.digest ?? null,
      digest: version.digest,
    };
    const now = await change("POST", path, { expect });
    const replaced = now.previous ? `replaced ${name}@${now.previous}, and ` : "";
    notify(`${name}@${now.current} ${replaced}is current.`);
    return () =>
      refresh(location.hash.startsWith("#catalog") ? link("catalog", name) : location.hash);
  }
  const content = [
    h(
      "p",
      `${describe(name, version)} ${effect} for requests to ${[name, ...followers].join(", ")}.`,
    ),
    warning && h("p.warning", warning),
  ];
  dialog({ title, content, label, submit });
}

export function confirmPromotion(adapter, version, { title, warning } = {}) {
  const reference = `${adapter.name}@${version.version}`;
  confirmSwitch(adapter, version, {
    title: title ?? `Promote ${reference}?`,
    label: `Make @${version.version} current`,
    path: adapterPath(reference, "/promote"),
    warning,
  });
}

export function confirmRollback(adapter, version) {
  confirmSwitch(adapter, version, {
    title: `Roll back ${adapter.name}?`,
    label: `Roll back to @${version.version}`,
    path: adapterPath(adapter.name, "/rollback"),
  });
}
