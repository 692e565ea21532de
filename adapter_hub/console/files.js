// Files that are chosen or dropped. A file of a dropped folder has its path as its name.

import { h } from "./dom.js";

async function filesUnder(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [new File([file], entry.fullPath.slice(1))];
  }
  const [reader, files] = [entry.createReader(), []];
  const nextBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let batch = await nextBatch(); batch.length; batch = await nextBatch()) {
    for (const child of batch)
      if (!child.name.startsWith(".")) files.push(...(await filesUnder(child)));
  }
  return files;
}

/** Call it within the drop event, after which the browser withholds the items. */
export async function droppedFiles(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const reading = items.map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry?.isDirectory ? filesUnder(entry) : item.getAsFile();
  });
  const files = (await Promise.all(reading)).flat();
  if (!files.length) throw new Error("That folder is empty. Drop the one that holds the files.");
  return files;
}

export const pathOf = (file) => file.webkitRelativePath || file.name;

/** As if the user had chosen them. */
export function choose(input, files) {
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  input.files = transfer.files;
  input.dispatchEvent(new Event("change"));
}

/** Files dropped anywhere go to the open dialog's box. */
export function dropBox(receive, ...content) {
  return Object.assign(h(".drop.stack", content), { receive });
}
