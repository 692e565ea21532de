import { get, rememberKey } from "./api.js";
import { addAdapter, catalog } from "./catalog.js";
import { compare } from "./compare.js";
import { action, empty, field, fill, form, h } from "./dom.js";
import { evaluations } from "./evaluations.js";
import { live } from "./live.js";

const views = { catalog, compare, evaluations, live };
const main = document.getElementById("view");
let visit = new AbortController();

function askForKey() {
  const input = h("input", { name: "key", type: "password", required: true, autocomplete: "off" });
  const unlock = form(field("Admin key", input), h("button.primary", "Unlock"), async () => {
    rememberKey(input.value);
    await get("admin/status");
    await show();
  });
  fill(main, empty("This hub needs its admin key", h("p", "It is kept in this tab only."), unlock));
  input.focus();
}

/** A view gets the item in the address, a way to redraw, and a signal that ends with the visit. */
async function show() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [wanted, item] = location.hash.slice(1).split("/");
  const section = Object.hasOwn(views, wanted) ? wanted : "catalog";
  for (const tab of document.querySelectorAll(".top nav a")) tab.ariaCurrent = tab.hash === `#${section}` ? "page" : null;
  const focused = main.contains(document.activeElement) ? document.activeElement : null;
  try {
    const status = await get("admin/status");
    document.getElementById("base").textContent = status.bases.map((base) => `${base.name} on ${base.device}`).join(", ");
    const content = await views[section]({ item: item && decodeURIComponent(item), refresh: show, signal, status });
    if (signal.aborted) return;
    fill(main, content);
    // Redrawing must not throw a keyboard user back to the top of the page.
    const controls = [...main.querySelectorAll("a, button")];
    if (focused) (controls.find((control) => control.textContent === focused.textContent) ?? controls[0])?.focus({ preventScroll: true });
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return askForKey();
    const loading = error.status === 503;
    const home = error.status === 404 && h("a", { href: `#${section}` }, "Back to the list");
    fill(main, empty(loading ? "Loading the base" : "That did not work", h("p", { role: "alert" }, error.message), home || action("Try again", show)));
    if (loading) setTimeout(() => signal.aborted || show(), 1500);
  }
}

function setTheme(theme) {
  if (theme) localStorage.setItem("theme", (document.documentElement.dataset.theme = theme));
  const dark = theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  Object.assign(document.getElementById("theme"), { textContent: dark ? "Light" : "Dark", onclick: () => setTheme(dark ? "light" : "dark") });
}

addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files") || event.target.type === "file") return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dragging");
  if (!event.dataTransfer.files.length || event.target.type === "file") return;
  event.preventDefault();
  addAdapter(show, event.dataTransfer.files);
});
addEventListener("hashchange", show);
setTheme(localStorage.getItem("theme"));
show();
