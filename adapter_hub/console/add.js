import { adapterPath, change, get, upload } from "./api.js";
import { dialog, notify, refresh } from "./controls.js";
import { field, h, link, select } from "./dom.js";
import { choose, dropBox, pathOf } from "./files.js";
import { confirmPromotion, versionOf } from "./promote.js";

// Often far larger than the adapter. The hub needs only their names, for its report.
const UNREAD = /\.(pt|pth|gguf|log|jsonl)$|(^|\/)(optimizer[^/]*\.bin|model[^/]*\.safetensors)$/;
const CHECKPOINTS = [
  ["", "the final save"],
  ["last", "the last checkpoint"],
  ["best", "the best checkpoint"],
  ["all", "every checkpoint, with none made current"],
];

async function findAdapter(name) {
  return (await get("admin/adapters?limit=1")).data.find((adapter) => adapter.name === name);
}

function nameFor(files) {
  const [top, below] = pathOf(files[0]).split("/");
  if (files.length > 1 && !below) return "";
  return top
    .replace(/(\.(zip|tar|t?gz|bz2|xz))+$/i, "")
    .replace(/[^\w.:+-]+/g, "-")
    .replace(/^[\W_]+|-$/g, "");
}

function formData(settings, files) {
  const body = new FormData();
  body.set("settings", JSON.stringify(settings));
  for (const file of files) {
    const isUnread = files.length > 1 && UNREAD.test(pathOf(file));
    body.append("file", isUnread ? new Blob() : file, pathOf(file));
  }
  return body;
}

async function undo({ name, added }) {
  for (const version of added) await change("DELETE", adapterPath(`${name}@${version}`));
}

/** A version that would replace a served one is only offered. */
function announce(record) {
  const { name, added, version, current } = record;
  const what = added.length
    ? `Added ${name}@${added.join(", @")}.`
    : `Those weights are ${name}@${version} already.`;
  const served = current
    ? `${name}@${current} is ${record.previous ? "still " : ""}current.`
    : "No version is current.";
  notify(`${what} ${served}`);
  refresh(link("catalog", name));
  if (version !== current && added.length <= 1) {
    confirmPromotion(record, versionOf(record, version), { title: `${what} Make it current?` });
  }
}

/** The path, the archive and the folder. Giving one clears the others, and suggests a name. */
function sources(name) {
  const path = h("input", { name: "path", placeholder: "runs/cricket", autocomplete: "off" });
  const archive = h("input", { name: "archive", type: "file" });
  const folder = h("input", { name: "folder", type: "file", webkitdirectory: true });
  const files = () => [...archive.files, ...folder.files];
  let suggested = "";
  function onChosen({ target }) {
    for (const other of [path, archive, folder]) if (other !== target) other.value = "";
    if (!files().length || (name.value && name.value !== suggested)) return;
    suggested = nameFor(files());
    name.value = suggested;
    name.oninput();
  }
  path.oninput = archive.onchange = folder.onchange = onChosen;
  const receive = (dropped) =>
    choose(dropped.length > 1 || dropped[0].name.includes("/") ? folder : archive, dropped);
  const box = dropBox(
    receive,
    field("Or drop or choose a zip or tar", archive),
    field("Or a folder of yours", folder),
  );
  return { controls: [field("Folder on the server", path), box], files };
}

export function addAdapter() {
  const name = h("input", { name: "name", required: true, autocomplete: "off" });
  const hint = h("small", { role: "status" });
  const known = get("admin/adapters?limit=1").then(
    ({ data }) => data,
    () => [],
  );
  name.oninput = async () => {
    const taken = (await known).find((adapter) => adapter.name === name.value.trim());
    hint.textContent = taken
      ? `${taken.name} exists. This adds a version, and asks before making it current.`
      : "";
  };
  const { controls, files } = sources(name);
  const progress = h("progress", { hidden: true, "aria-label": "Adding" });

  async function submit({ path, subfolder, checkpoints }, signal) {
    if (!path.value.trim() && !files().length)
      throw new Error("Give a folder on the server, or choose what to upload.");
    const settings = {
      name: name.value.trim(),
      path: path.value.trim() || null,
      origin: files().length ? pathOf(files()[0]).split("/")[0] : null,
      subfolder: subfolder.value.trim(),
      checkpoints: checkpoints.value || null,
    };
    const current = settings.checkpoints !== "all" && !(await findAdapter(settings.name));
    const body = formData(
      { ...settings, current, expect: current ? { version_count: 0 } : null },
      files(),
    );
    const target = `admin/adapters?${new URLSearchParams({ name: settings.name })}`; // checked before the upload
    const record = await upload(target, body, { signal, progress, undo });
    return () => announce(record);
  }
  const content = [
    h("div", field("Name, as requests will give it", name), hint),
    controls,
    field(
      "Subfolder, if it holds several adapters",
      h("input", { name: "subfolder", autocomplete: "off" }),
    ),
    field("From a training run, take", select("checkpoints", CHECKPOINTS)),
    progress,
  ];
  dialog({ title: "Add an adapter", content, label: "Add", submit, cancellable: true });
}
