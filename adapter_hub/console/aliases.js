import { change, get } from "./api.js";
import { action, dialog, notify } from "./controls.js";
import { field, h, select, subject, table } from "./dom.js";

const aliasPath = (alias) => `admin/aliases/${encodeURIComponent(alias)}`;

async function point(alias, target, expect) {
  const { previous } = await change("PUT", aliasPath(alias), { body: { target }, expect });
  notify(
    `${alias} points at ${target}${previous && previous !== target ? `, in place of ${previous}` : ""}.`,
  );
}

function setAlias({ name, versions }) {
  const digests = new Map(
    versions.toReversed().map(({ version, digest }) => [`${name}@${version}`, digest]),
  );
  const content = [
    field(
      "Alias",
      h("input", {
        name: "alias",
        required: true,
        placeholder: `${name}@prod`,
        autocomplete: "off",
      }),
    ),
    field(
      "Target",
      select("target", [[name, `${name}, whichever version is current`], ...digests.keys()]),
    ),
  ];
  async function submit(fields) {
    const [alias, target] = [fields.alias.value.trim(), fields.target.value];
    const taken = new Map(Object.entries((await get("admin/aliases")).aliases)).get(alias) ?? null;
    const move = () => point(alias, target, { target: taken, digest: digests.get(target) });
    if (!taken || taken === target) return move();
    const warning = h(
      "p",
      `${alias} is in use. ${target} will replace ${taken} for requests to it.`,
    );
    return () =>
      dialog({ title: `Move ${alias}?`, content: warning, label: "Move it", submit: move });
  }
  dialog({ title: "Set or move an alias", content, label: "Set", submit });
}

function removeAlias(alias, target) {
  async function submit() {
    await change("DELETE", aliasPath(alias), { expect: { target } });
    notify(`Removed the alias ${alias}.`);
  }
  const content = h("p", `Requests to ${alias} will no longer reach ${target}, which stays.`);
  dialog({ title: `Remove ${alias}?`, content, label: "Remove it", submit, kind: "danger" });
}

/** `targets` has each alias's target, as the hub spells it. */
export function aliases(adapter, targets) {
  const rows = Object.entries(targets)
    .filter(([, target]) => target.split("@")[0] === adapter.name)
    .map(([alias, target]) => {
      const remove = action("Remove", () => removeAlias(alias, target), {
        name: `Remove ${alias}`,
      });
      return [subject(alias, remove), target];
    });
  return h(
    "section.card",
    h(
      ".row.apart",
      h("h2", "Aliases"),
      action("Set alias", () => setAlias(adapter)),
    ),
    rows.length > 0 && table(["Alias", "Points at"], rows),
  );
}
