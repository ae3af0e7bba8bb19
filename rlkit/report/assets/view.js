// What the reader has chosen. The URL's fragment is its one home: a control writes to it, and the page is drawn from it.

const CONTROLS = ["from", "to", "average", "search", "sampled", "run", "split", "show", "stop", "order", "as", "metric"];
const chosen = () => new URLSearchParams(location.hash.slice(1));
const defaultOf = (control) => (control.type === "checkbox" ? String(control.defaultChecked) : control.options?.[0]?.value ?? "");
const valueOf = (control) => (control.type === "checkbox" ? String(control.checked) : control.value);
const view = {};
const parts = [];

// `draw` is called at the start, and whenever one of the view's `keys` has changed.
const drawnFrom = (keys, draw) => parts.push({ keys, draw });

function showView() {
  const url = chosen();
  for (const id of CONTROLS) {
    const control = byId(id);
    const value = url.get(id) ?? defaultOf(control);
    if (control.type === "checkbox") control.checked = value === "true";
    else if (control.value !== value) control.value = value;
    if (control.selectedIndex === -1) control.selectedIndex = 0;
    view[id] = control.type === "checkbox" ? control.checked : control.value;
  }
  view.page = Math.max(1, Math.floor(Number(url.get("page"))) || 1);
  view.hide = url.getAll("hide");
  for (const part of parts) {
    const state = JSON.stringify(part.keys.map((key) => view[key]));
    if (state === part.state) continue;
    part.state = state;
    part.draw();
  }
}

// Each change is a value, a list of them, or "" for the default.
function choose(changes) {
  const url = chosen();
  for (const [key, value] of Object.entries(changes)) {
    url.delete(key);
    for (const one of [value].flat()) if (one !== "") url.append(key, one);
  }
  history.replaceState(null, "", `#${url}`);
  showView();
}

const inRange = (step) => (view.from === "" || step >= Number(view.from)) && (view.to === "" || step <= Number(view.to));

function followView() {
  for (const id of CONTROLS) {
    const control = byId(id);
    const firstPage = ["as", "metric", "average"].includes(id) ? {} : { page: "" };
    control.addEventListener("input", () => {
      if (control.validity.badInput) return;
      choose({ [id]: valueOf(control) === defaultOf(control) ? "" : valueOf(control), ...firstPage });
    });
  }
  // The links name sections, but the fragment holds the view.
  for (const link of document.querySelectorAll("nav a")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      byId(link.hash.slice(1)).focus({ preventScroll: true });
      byId(link.hash.slice(1)).scrollIntoView();
    });
  }
  addEventListener("hashchange", showView);
  addEventListener("pageshow", showView);
  showView();
}
