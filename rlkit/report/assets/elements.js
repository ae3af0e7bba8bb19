"use strict";
// Text from a run reaches the page only through `element`, which makes text nodes of it.

const byId = (id) => document.getElementById(id);
const unique = (items) => [...new Set(items)];
const COLORS = ["#1d6fd6", "#e0731a", "#1a9850", "#b0419c", "#c9302c", "#13a0ad", "#8a6d1d", "#5f6b7a"];
const colorOf = (number) => COLORS[number % COLORS.length];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.flat().filter(Boolean));
  return node;
}

function swatch(color, ...label) {
  const dot = element("span", "dot");
  dot.style.background = color;
  return element("span", "", dot, ...label);
}

const figure = (value) => (value == null ? "none" : String(Number(value.toPrecision(3))));
const quiet = (text) => text && element("span", "quiet", text);
