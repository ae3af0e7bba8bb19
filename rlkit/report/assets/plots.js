// One chart. A line is { name, color, step, value }, with `low` and `high` for a band, and a `kind`: "line", "points" or "stack".

// Titles and legends are elements of the page. Plotly reads markup in its labels, so those are escaped.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function reading({ value, low, high, seeds }, i) {
  if (value[i] == null) return "not finite";
  return figure(value[i]) + (low?.[i] == null ? "" : ` (${seeds ? "seeds: " : ""}${figure(low[i])} to ${figure(high[i])})`);
}

function withinRange(line) {
  const kept = (values) => values?.filter((_, i) => inRange(line.step[i]));
  return { ...line, step: kept(line.step), value: kept(line.value), low: kept(line.low), high: kept(line.high) };
}

function tracesOf(line) {
  const { step: x, value: y, low, high, color, kind } = line;
  const trace = { x, y, name: plain(line.name), text: x.map((_, i) => reading(line, i)), hovertemplate: "%{text}" };
  if (kind === "stack") {
    return [{ ...trace, stackgroup: "time", mode: x.length > 1 ? "lines" : "markers", line: { width: 0, color }, fillcolor: color }];
  }
  const alone = (value, i) => value != null && y[i - 1] == null && y[i + 1] == null;
  const mode = kind === "points" || y.some(alone) ? "lines+markers" : "lines";
  Object.assign(trace, { mode, line: { color, width: 1.6 }, marker: { size: kind === "points" ? 7 : 4 } });
  if (!low) return [trace];
  if (kind === "points") {
    const distances = (bounds) => bounds.map((bound, i) => (bound == null ? 0 : Math.abs(bound - y[i])));
    return [{ ...trace, error_y: { array: distances(high), arrayminus: distances(low), thickness: 1.4 } }];
  }
  const known = x.map((_, i) => i).filter((i) => low[i] != null && high[i] != null);
  const around = [...known, ...known.toReversed()];
  const band = { x: around.map((i) => x[i]), y: around.map((i, n) => (n < known.length ? low : high)[i]) };
  return [{ ...band, mode: "none", fill: "toself", fillcolor: color, opacity: 0.18, hoverinfo: "skip" }, trace];
}

async function plot(target, lines, [first, last]) {
  const traces = lines.flatMap(tracesOf);
  const axis = { gridcolor: "#eef0f3", zerolinecolor: "#dfe3e8", automargin: true, exponentformat: "e" };
  const margin = (last - first) / 40 || 1;
  // Plotly gives a constant a range of ±1, in which a learning rate looks like 0.
  const values = unique(traces.flatMap((trace) => trace.y)).filter((value) => value != null);
  const constant = values.length === 1 && values[0] !== 0 && !traces.some((trace) => trace.error_y || trace.stackgroup);
  const xaxis = { ...axis, exponentformat: "none", zeroline: false, title: { text: "step", standoff: 4 } };
  const layout = {
    margin: { l: 36, r: 10, t: 8, b: 30 },
    font: { size: 11, color: "#5f6b7a", family: "system-ui, Arial, sans-serif" },
    xaxis: { ...xaxis, range: [first - margin, last + margin], ...(last - first < 6 && { dtick: 1 }) },
    yaxis: { ...axis, fixedrange: true, ticklabelstandoff: 4, ...(constant && { range: [0, 2 * values[0]].sort((a, b) => a - b) }) },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
  };
  await Plotly.newPlot(target, traces, layout, { displayModeBar: false, responsive: true, showTips: false, doubleClick: false });
  target.on("plotly_doubleclick", () => choose({ from: "", to: "", page: "" }));
  target.on("plotly_relayout", ({ "xaxis.range[0]": from, "xaxis.range[1]": to }) => {
    if (from !== undefined) choose({ from: Math.max(0, Math.round(from)), to: Math.round(to), page: "" });
  });
}

// A run can have hundreds of metrics, so a chart is drawn when it comes into view.
const undrawn = new Map();
const viewport = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting || !undrawn.has(target)) continue;
    undrawn.get(target)();
    undrawn.delete(target);
  }
}, { rootMargin: "200px" });

function removeCharts(parent) {
  for (const target of parent.querySelectorAll(".plot")) {
    viewport.unobserve(target);
    if (!undrawn.delete(target)) Plotly.purge(target);
  }
  parent.replaceChildren();
}

// `span` is the first and the last step of its axis.
function chart(title, whole, legend, span) {
  const lines = whole.map(withinRange);
  const steps = unique(lines.flatMap((line) => line.step)).sort((a, b) => a - b);
  const target = element("div", "plot");
  undrawn.set(target, () => plot(target, lines, span));
  viewport.observe(target);
  const readout = steppable(target, title, steps.length, (i) => {
    if (target.layout) i == null ? Plotly.Fx.unhover(target) : Plotly.Fx.hover(target, { xval: steps[i] });
    const there = lines.filter((line) => line.step.includes(steps[i]));
    return `step ${steps[i]}: ${there.map((line) => `${line.name} ${reading(line, line.step.indexOf(steps[i]))}`).join(", ")}`;
  });
  return element("figure", "", element("figcaption", "", title), element("div", "legend", legend), target, readout);
}
