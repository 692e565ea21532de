// Elements are built from nodes and strings, never from markup, so names and model output stay text.

/** h("button.primary", {onclick}, "Save") */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (value === undefined || value === null) continue;
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);
export const field = (label, control) => h("label", h("span", label), control);
export const tick = (label, properties) => h("label.tick", h("input", { type: "checkbox", ...properties }), label);
export const empty = (title, ...more) => h(".card.empty", h("h2", title), more);
export const facts = (pairs) => h("dl", Object.entries(pairs).map(([name, value]) => value && [h("dt", name), h("dd", value)]));
export const when = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const bytes = (size) => (size >= 2 ** 30 ? `${(size / 2 ** 30).toFixed(1)} GiB` : `${(size / 2 ** 20).toFixed(1)} MiB`);
export const link = (section, item) => `#${section}/${encodeURIComponent(item)}`;

export function select(name, options, value) {
  return h("select", { name }, options.map((option) => h("option", { selected: option === value }, option)));
}

export function table(headers, rows) {
  const head = h("thead", h("tr", headers.map((header) => h("th", { scope: "col" }, header))));
  return h(".scroll", h("table", head, h("tbody", rows.map((cells) => h("tr", cells.map((cell) => h("td", [cell])))))));
}

export function sideList(label, section, items, chosen) {
  const entry = ({ id, lines }) => h("a", { href: link(section, id), "aria-current": id === chosen ? "true" : null }, lines);
  return h("nav.card.list", { "aria-label": label }, items.map(entry));
}

let noticeTimer;
export function notify(text) {
  const notice = document.getElementById("notice");
  notice.textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.textContent = ""), 6000);
}

/** A button whose failure is shown, not swallowed. */
export function action(label, run, kind = "plain") {
  const onclick = () => Promise.resolve().then(run).catch((error) => notify(error.message));
  return h(`button.${kind}`, { type: "button", onclick }, label);
}

/** A form that shows its own errors, keeps what was typed, and cannot be sent twice at once. */
export function form(children, buttons, submit) {
  const problem = h("p.error", { role: "alert" });
  let busy = false;
  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    busy = true;
    problem.textContent = "";
    try {
      await submit(event.target.elements);
    } catch (error) {
      problem.textContent = error.message;
    }
    busy = false;
  }
  return h("form.stack", { onsubmit }, children, problem, h(".row", buttons));
}

export function dialog(title, children, label, submit, kind = "primary") {
  const buttons = [h(`button.${kind}`, label), action("Cancel", () => element.close())];
  const body = form([h("h2", title), children], buttons, async (fields) => {
    await submit(fields);
    element.close();
  });
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, body);
  document.body.append(element);
  element.showModal();
  return element;
}
