"use strict";
// Text from a run reaches the page only through `element`, which makes text nodes of it.

const byId = (id) => document.getElementById(id);
const unique = (items) => [...new Set(items)];
const sum = (values) => values.reduce((a, b) => a + b, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const COLORS = ["#1d6fd6", "#e0731a", "#1a9850", "#b0419c", "#c9302c", "#13a0ad", "#8a6d1d", "#5f6b7a", "#5b34c4", "#8fb800"];
// Past the list, the golden angle keeps each new hue far from those before it.
const colorOf = (number) => COLORS[number] ?? `hsl(${Math.round(number * 137.5) % 360}, 60%, ${number % 2 ? 30 : 58}%)`;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.flat(2).filter(Boolean));
  return node;
}

function swatch(color, ...label) {
  const dot = element("span", "dot");
  dot.style.background = color;
  return element("span", "", dot, ...label);
}

const figure = (value) => (value == null ? "none" : String(Number(value.toPrecision(3))));
const quiet = (text) => text && element("span", "quiet", text);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Makes `node` a stop of the Tab key, in which the arrow keys, Home and End choose one of `count` items.
// `show` gets the item's number and returns what to say of it. It gets null when the focus leaves.
function steppable(node, label, count, show) {
  const readout = element("div", "readout");
  readout.setAttribute("role", "status");
  Object.assign(node, { tabIndex: 0, role: "group", ariaLabel: `${label}. The arrow keys read it.` });
  let at = 0;
  const go = (to) => {
    at = Math.max(0, Math.min(count - 1, to));
    readout.textContent = count ? show(at) : "";
  };
  node.addEventListener("focus", () => node.matches(":focus-visible") && go(at));
  node.addEventListener("blur", () => (show(null), (readout.textContent = "")));
  node.addEventListener("keydown", (event) => {
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, PageUp: at - 10, PageDown: at + 10, Home: 0, End: count - 1 }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    go(to);
  });
  return readout;
}
