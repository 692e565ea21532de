import { change, get } from "./api.js";
import { action, dialog, notify, numberField } from "./controls.js";
import { field, h, select, subject, table } from "./dom.js";

const aliasPath = (alias) => `admin/aliases/${encodeURIComponent(alias)}`;

async function point(alias, body, expect) {
  const { previous, target } = await change("PUT", aliasPath(alias), { body, expect });
  notify(
    `${alias} points at ${target}${previous && previous !== target ? `, in place of ${previous}` : ""}.`,
  );
}

/** Asks first, if the alias is in use. */
async function moveTo(alias, target, body, digest) {
  const taken = new Map(Object.entries((await get("admin/aliases")).aliases)).get(alias) ?? null;
  const move = () => point(alias, body, { target: taken, digest });
  if (!taken || taken === target) return move();
  const warning = h("p", `${alias} is in use. ${target} will replace ${taken} for requests to it.`);
  return () =>
    dialog({ title: `Move ${alias}?`, content: warning, label: "Move it", submit: move });
}

const aliasField = (name, value) =>
  field(
    "Alias",
    h("input", {
      name: "alias",
      value,
      required: true,
      placeholder: `${name}@prod`,
      autocomplete: "off",
    }),
  );

function share(weights, ...targets) {
  const sum = (numbers) => numbers.reduce((total, number) => total + (number ?? 0), 0);
  return `${+((100 * sum(targets.map((target) => weights[target]))) / sum(Object.values(weights))).toPrecision(3)}%`;
}

/** Such as "10% of prod", for each split that reaches this version. */
export function sharesOf({ name, current, splits }, version) {
  const targets = [`${name}@${version}`, ...(version === current ? [name] : [])];
  return Object.entries(splits)
    .filter(([, weights]) => targets.some((target) => Object.hasOwn(weights, target)))
    .map(([alias, weights]) => `${share(weights, ...targets)} of ${alias}`);
}

function splitAlias({ name, versions, current }, alias, weights) {
  const own = versions.toReversed().map(({ version }) => `${name}@${version}`);
  const first = current ? `${name}@${current}` : "base";
  const sides = weights
    ? Object.entries(weights)
    : [
        [first, 9],
        [own.find((one) => one !== first) ?? "base", 1],
      ];
  const choices = [...new Set([...own, ...sides.map(([target]) => target), "base"])];
  const side = ([target, value], index) =>
    h(
      ".panes",
      field(`Target ${index + 1}`, select(`target${index}`, choices, target)),
      numberField(`Weight ${index + 1}`, { name: `weight${index}`, value, min: 0, max: 1e12 }),
    );
  function submit(fields) {
    const chosen = sides.map((_, index) => [
      fields[`target${index}`].value,
      fields[`weight${index}`].readNumber(),
    ]);
    const targets = Object.fromEntries(chosen);
    if (Object.keys(targets).length < chosen.length)
      throw new Error("Two targets are the same. Choose another.");
    return moveTo(fields.alias.value.trim(), chosen.map((pair) => pair.join("=")).join(" "), {
      targets,
    });
  }
  const note = h(
    "small",
    "Requests are shared by weight. Those with the same user stay on one side.",
  );
  dialog({
    title: "Split an alias's requests",
    content: [aliasField(name, alias), sides.map(side), note],
    label: "Split",
    submit,
  });
}

function setAlias({ name, versions }) {
  const digests = new Map(
    versions.toReversed().map(({ version, digest }) => [`${name}@${version}`, digest]),
  );
  const content = [
    aliasField(name),
    field(
      "Target",
      select("target", [[name, `${name}, whichever version is current`], ...digests.keys()]),
    ),
  ];
  function submit({ alias, target: { value: target } }) {
    return moveTo(alias.value.trim(), target, { target }, digests.get(target));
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

/** `targets` has each alias's target, as the hub spells it, and `splits` the weights of those with several. */
export function aliases(adapter, { aliases: targets, splits }) {
  const rows = Object.entries(targets)
    .filter(([, target]) => target.split(" ").some((one) => one.split(/[@=]/)[0] === adapter.name))
    .map(([alias, target]) => {
      const remove = action("Remove", () => removeAlias(alias, target), {
        name: `Remove ${alias}`,
      });
      if (!Object.hasOwn(splits, alias)) return [subject(alias, remove), target];
      const weights = splits[alias];
      const shares = Object.keys(weights).map((one) => `${one} (${share(weights, one)})`);
      const edit = action("Weights", () => splitAlias(adapter, alias, weights), {
        name: `Weights of ${alias}`,
      });
      return [subject(alias, remove), h(".row", shares.join(", "), edit)];
    });
  return h(
    "section.card",
    h(
      ".row.apart",
      h("h2", "Aliases"),
      h(
        ".row",
        action("Set alias", () => setAlias(adapter)),
        adapter.versions.length > 0 && action("Split traffic", () => splitAlias(adapter)),
      ),
    ),
    rows.length > 0 && table(["Alias", "Points at"], rows),
  );
}
