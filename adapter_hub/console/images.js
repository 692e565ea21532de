// Images for a prompt: chosen, pasted or dropped. They outlive a visit to another page.

import { action, notify } from "./controls.js";
import { field, fill, h } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp"];
const PREVIEW = 64; // pixels

const chosen = new Map(); // each file, and its entry in the list
const list = h(".row");
const input = h("input", { type: "file", accept: TYPES.join(), multiple: true });

/** A canvas, since the page's policy lets it load no image from a file. */
function preview(file) {
  const canvas = h("canvas", { width: PREVIEW, height: PREVIEW, "aria-hidden": "true" });
  const draw = (bitmap) => {
    const scale = PREVIEW / Math.max(bitmap.width, bitmap.height);
    const [width, height] = [bitmap.width * scale, bitmap.height * scale];
    const context = canvas.getContext("2d");
    context.drawImage(bitmap, (PREVIEW - width) / 2, (PREVIEW - height) / 2, width, height);
    bitmap.close();
  };
  createImageBitmap(file).then(draw, () => canvas.remove()); // the hub will say what is wrong
  return canvas;
}

function remove(file) {
  chosen.delete(file);
  fill(list, [...chosen.values()]);
  input.focus();
}

function add(files) {
  for (const file of files) {
    const button = action("Remove", () => remove(file), { name: `Remove ${file.name}` });
    const name = file.name.length > 24 ? `${file.name.slice(0, 23)}…` : file.name;
    chosen.set(file, h(".row", preview(file), h("small", name), button));
  }
  fill(list, [...chosen.values()]);
  notify(`The prompt has ${chosen.size === 1 ? "an image" : `${chosen.size} images`}.`);
}

/** Anything else that is dropped is an adapter, which the page as a whole takes. */
function receive(event) {
  const transfer = event.dataTransfer ?? event.clipboardData;
  const files = [...transfer.files];
  const isText = event.type === "paste" && transfer.types.includes("text/plain"); // as from a spreadsheet
  if (!input.isConnected || document.querySelector("dialog[open]") || isText) return;
  if (!files.length || !files.every((file) => file.type.startsWith("image/"))) return;
  event.preventDefault();
  event.stopPropagation();
  document.body.classList.remove("dragging");
  add(files);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

input.onchange = () => {
  add([...input.files]);
  input.value = "";
};
document.addEventListener("drop", receive);
document.addEventListener("paste", receive);

export const imagePicker = () => [field("Add images: choose, paste or drop", input), list];
export const chosenImages = () => Promise.all([...chosen.keys()].map(dataUrl));
