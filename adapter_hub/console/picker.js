import { h, tick } from "./dom.js";

/** Returns the element, and a function that gives the chosen names. */
export function modelPicker(names, chosen) {
  const ticks = names.map((name) =>
    tick(name, { name: "models", value: name, checked: chosen.includes(name) }),
  );
  const element = h("fieldset", h("legend", "Models"), h(".row", ticks));
  return [element, () => [...element.querySelectorAll(":checked")].map((box) => box.value)];
}

export const baseNames = (status) => ["base", ...status.bases.slice(1).map((base) => base.name)];
