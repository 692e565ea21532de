// Recorded replies. One filter serves the list and the downloads, so they cannot differ.

import { change, download, get } from "./api.js";
import { action, dialog, form, notify, numberField, refresh } from "./controls.js";
import {
  badge,
  count,
  empty,
  field,
  fill,
  h,
  heading,
  select,
  sideList,
  table,
  when,
} from "./dom.js";
import { fixed } from "./scores.js";
import { spellTurn } from "./turns.js";

const PAGE = 25;
const filters = new Map(); // by name: the version and the least score that the user chose

function path(action, query) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  return `admin/traffic${action}?${new URLSearchParams(given)}`;
}

function exchange(row) {
  const pane = (title, text) => h(".stack", h("h3", title), h("pre", text));
  const [prompt, reply] = [row.prompt, row.completion].map((part) =>
    typeof part === "string" ? [{ content: part }] : part,
  );
  const earlier = prompt.length > 1 && prompt.slice(0, -1);
  const through =
    row.asked === row.model.split("@")[0] || row.asked === row.model ? "" : `, as ${row.asked}`;
  return h(
    ".stack.changed",
    h(
      ".row",
      row.score === null ? badge("not scored") : badge(`score ${row.score}`, "accent"),
      row.finish_reason === "length" && badge("cut", "bad"),
      h(
        "small",
        `${row.model}${through}; ${when(row.created_at)}; ${row.id}${row.index ? `, choice ${row.index}` : ""}`,
      ),
    ),
    earlier &&
      h(
        "details",
        h("summary", count(earlier.length, "earlier turn")),
        h("pre", earlier.map((turn) => `${turn.role}: ${spellTurn(turn)}`).join("\n\n")),
      ),
    h(".panes", pane("Prompt", prompt.map(spellTurn).at(-1)), pane("Reply", spellTurn(reply[0]))),
  );
}

function replies(first, query) {
  const list = h(".stack", first.data.map(exchange));
  let { next } = first;
  const more = action("Show older", async () => {
    const page = await get(path("", { ...query, limit: PAGE, before: next }));
    const added = page.data.map(exchange);
    list.append(...added);
    next = page.next;
    more.hidden = !next;
    if (!next && added.length) Object.assign(added[0], { tabIndex: -1 }).focus(); // the button has gone
  });
  more.hidden = !next;
  if (!first.data.length) fill(list, h("p.muted", "No reply fits this filter."));
  return [list, h(".row", more)];
}

async function save(query, pairs) {
  const filename = `${query.model}-${pairs ? "pairs" : "rows"}.jsonl`;
  const ifEmpty = pairs
    ? "There are no pairs. One needs two different replies to a prompt, with different scores."
    : "No reply that can be trained on fits this filter.";
  const headers = await download(path("/rows", { ...query, pairs }), filename, ifEmpty);
  const leftOut = headers.get("x-adapter-hub-left-out");
  if (leftOut) notify(`A file holds one kind of prompt. These replies were left out: ${leftOut}.`);
}

function confirmDeletion(name) {
  async function submit() {
    const { deleted } = await change("DELETE", path("", { model: name }));
    notify(`Deleted the recorded replies of ${name}: ${deleted}.`);
    return () => refresh("#traffic");
  }
  const content = h("p", "Its prompts, replies and scores cannot be recovered. The model stays.");
  dialog({
    title: `Delete the traffic of ${name}?`,
    content,
    label: "Delete for good",
    submit,
    kind: "danger",
  });
}

function totals(name, versions) {
  const rows = versions.map(({ model, replies, scored, mean_score, cut }) => [
    model,
    replies,
    scored,
    mean_score === null ? "–" : fixed(mean_score),
    cut,
  ]);
  const remove = action("Delete", () => confirmDeletion(name), { kind: "danger" });
  return h(
    "section.card",
    h(".row.apart", h("h2", name), remove),
    table(["Version", "Replies", "Scored", "Mean score", "Cut"], rows),
  );
}

async function details(name, versions, signal) {
  const models = versions.map(({ model }) => model).filter((model) => model !== name);
  const kept = filters.get(name);
  const query = {
    model: models.includes(kept?.model) ? kept.model : name,
    min_score: kept?.min_score,
  };
  const first = await get(path("", { ...query, limit: PAGE }), signal);
  const fields = h(
    ".fields",
    field("Version", select("model", [[name, "all"], ...models], query.model)),
    numberField("Least score", {
      name: "least",
      value: query.min_score,
      min: -1e15,
      max: 1e15,
      placeholder: "any",
    }),
  );
  function apply({ model, least }) {
    filters.set(name, { model: model.value, min_score: least.readNumber() });
    refresh();
  }
  const exporting = (label, pairs) =>
    action(label, () => {
      const { model, least } = filter.elements;
      const shown = { model: model.value, min_score: least.readNumber() };
      apply(filter.elements);
      return save(shown, pairs);
    });
  const buttons = [
    h("button.primary", "Filter"),
    exporting("Download rows", false),
    exporting("Download pairs", true),
  ];
  const filter = form(fields, buttons, apply);
  return h(
    ".stack",
    totals(name, versions),
    h("section.card", h("h2", "Replies"), filter, replies(first, query)),
  );
}

export async function traffic({ item, signal }) {
  const { versions } = await get(path("", { limit: 1 }), signal);
  const names = Map.groupBy(versions, ({ model }) => model.split("@")[0]);
  if (!names.size) {
    const advice = h("p", "Switch on Record in a model's settings, or run:");
    return [
      heading("Traffic"),
      empty("Nothing is recorded", advice, h("pre", "adapter-hub set NAME record=true")),
    ];
  }
  const name = item || names.keys().next().value;
  const entries = [...names].map(([id, own]) => ({
    id,
    lines: [
      h("strong", id),
      h("small", `${own.reduce((sum, one) => sum + one.replies, 0)} recorded`),
    ],
  }));
  const shown = names.has(name)
    ? await details(name, names.get(name), signal)
    : empty(`Nothing is recorded for ${name}`);
  return [heading("Traffic"), h(".split", sideList("Models", "traffic", entries, name), shown)];
}
