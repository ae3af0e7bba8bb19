// Titles and legends are elements of the page. Plotly reads markup in its labels, so those are escaped.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// A run can have hundreds of metrics, so a chart is drawn when it comes into view.
const undrawn = new Map();
const viewport = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting || !undrawn.has(target)) continue;
    const traces = undrawn.get(target);
    undrawn.delete(target);
    const axis = { gridcolor: "#eef0f3", zerolinecolor: "#dfe3e8", automargin: true, exponentformat: "e" };
    const steps = unique(traces.flatMap((trace) => trace.x));
    const [first, last] = [Math.min(...steps), Math.max(...steps)];
    const short = last - first < 6;
    // Plotly would end the axis at the last finite value, and so hide a gap at the end.
    const toTheEnd = traces.some((trace) => trace.y.at(-1) == null) && { range: [first - (last - first) / 50, last] };
    // Plotly gives a constant a range of ±1, in which a learning rate looks like 0.
    const values = unique(traces.flatMap((trace) => trace.y)).filter((value) => value != null);
    const constant = values.length === 1 && values[0] !== 0 && !traces.some((trace) => trace.error_y || trace.stackgroup);
    const layout = {
      margin: { l: 36, r: 10, t: 8, b: 30 },
      font: { size: 11, color: "#5f6b7a", family: "system-ui, Arial, sans-serif" },
      xaxis: { ...axis, exponentformat: "none", title: { text: "step", standoff: 4 }, ...(short && { dtick: 1 }), ...toTheEnd },
      yaxis: { ...axis, ticklabelstandoff: 4, ...(constant && { range: [0, 2 * values[0]].sort((a, b) => a - b) }) },
      showlegend: false,
      hovermode: "x unified",
      hoverlabel: { namelength: -1 },
    };
    Plotly.newPlot(target, traces, layout, { displayModeBar: false, responsive: true, showTips: false });
  }
}, { rootMargin: "200px" });

function chart(title, traces, legend = []) {
  const plot = element("div", "plot");
  undrawn.set(plot, traces);
  viewport.observe(plot);
  return element("figure", "", element("figcaption", "", title), element("div", "legend", legend), plot);
}

// `source` is "curves", whose band is the range of the steps in a point, or "evaluation", whose band is an interval.
function metricChart(runs, source, name, title = name) {
  const shown = runs.filter((run) => run[source].has(name));
  const traces = shown.flatMap((run) => {
    const { step: x, value: y, low, high } = run[source].get(name);
    const alone = (value, i) => value != null && y[i - 1] == null && y[i + 1] == null;
    const sparse = source === "evaluation" && x.length <= 40;
    const line = {
      x, y, name: plain(run.name), mode: sparse || y.some(alone) ? "lines+markers" : "lines",
      line: { color: run.color, width: 1.6 }, marker: { size: sparse ? 7 : 4 },
    };
    if (!low) return [line];
    if (sparse) {
      const distances = (bounds) => bounds.map((bound, i) => (bound == null ? 0 : Math.abs(bound - y[i])));
      return [{ ...line, error_y: { array: distances(high), arrayminus: distances(low), thickness: 1.4 } }];
    }
    const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip", connectgaps: true };
    return [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: `${run.color}30` }, line];
  });
  const legend = shown.map((run) => {
    const { low, high } = run[source].get(name);
    const { step, value } = run.last[source].get(name);
    const label = runs.length > 1 ? `${run.name}:` : "last:";
    if (value == null) return swatch(run.color, `${label} `, element("b", "not-finite", `not finite since step ${step}`));
    const interval = source === "evaluation" && low?.at(-1) != null ? ` (${figure(low.at(-1))} to ${figure(high.at(-1))})` : "";
    const when = step < run.last[source].get("step").value ? ` at step ${step}` : "";
    return swatch(run.color, `${label} ${figure(value)}${interval}${when}`);
  });
  return shown.length > 0 && chart(title, traces, legend);
}

const TIME_COLORS = ["#5fbfb4", "#9a8fd9", "#b8c0cc", "#e8b860", "#e38fa6", "#8fbf6a"];

function timeChart(runs, run) {
  const total = run.time.reduce((sum, part) => sum + part.mean, 0);
  const names = unique(runs.flatMap((other) => other.time.map((part) => part.name)));
  const color = (part) => TIME_COLORS[names.indexOf(part.name) % TIME_COLORS.length];
  const traces = run.time.map((part) => ({
    x: part.step, y: part.value, name: plain(part.name), stackgroup: "time", mode: part.step.length > 1 ? "lines" : "markers",
    line: { width: 0, color: color(part) }, fillcolor: color(part),
  }));
  const legend = run.time.map((part) => swatch(color(part), `${part.name} ${Math.round((100 * part.mean) / total)}%`));
  const title = `Seconds a step${runs.length > 1 ? ` in ${run.name}` : ""}: ${figure(total)} on average`;
  return traces.length > 0 && chart(title, traces, legend);
}

function showHeadline(runs) {
  const headline = (source) => ["reward", "loss"].find((name) => runs.some((run) => run[source].has(name)));
  const [trained, held] = [headline("curves"), headline("evaluation")];
  const interval = runs.some((run) => run.evaluation.get(held)?.low) ? ", with its 95% interval" : "";
  const accuracies = unique(runs.flatMap((run) => [...run.evaluation.keys()]))
    .filter((name) => /^(sets\/[^/]+\/)?rewards\/.+\/accuracy$/.test(name));
  const sameAsReward = (name) => runs.every(({ evaluation }) => `${evaluation.get(name)?.value}` === `${evaluation.get("reward")?.value}`);
  const charts = [
    metricChart(runs, "curves", trained, `Training ${trained}`),
    metricChart(runs, "evaluation", held, `Held-out ${held}${interval}`),
    ...accuracies.filter((name) => accuracies.length > 1 || !sameAsReward(name))
      .map((name) => metricChart(runs, "evaluation", name, `Held-out accuracy: ${name.replace(/^sets\/|rewards\/|\/accuracy$/g, "")}`)),
    ...runs.map((run) => timeChart(runs, run)),
  ];
  byId("headline").append(...charts.filter(Boolean));
}

function showCurves(runs) {
  const names = (source) => unique(runs.flatMap((run) => [...run[source].keys()]));
  const prefixes = new Map([["training", []], ["held out", names("evaluation").map((name) => ["evaluation", name])]]);
  for (const name of names("curves")) {
    const prefix = name.includes("/") ? `${name.split("/")[0]}/` : "training";
    prefixes.set(prefix, [...(prefixes.get(prefix) ?? []), ["curves", name]]);
  }
  const order = [...prefixes.keys()].filter((prefix) => prefix !== "held out").concat("held out");
  const blocks = order.filter((prefix) => prefixes.get(prefix).length).map((prefix) => {
    const charts = prefixes.get(prefix).map(([source, name]) => metricChart(runs, source, name));
    return element("div", "", element("h3", "", prefix), element("div", "charts", charts));
  });
  byId("prefixes").append(...(blocks.length ? blocks : [quiet("No step has been logged yet.")]));
  byId("metric").addEventListener("input", ({ target }) => {
    for (const block of blocks) {
      const charts = [...block.querySelectorAll("figure")];
      for (const one of charts) one.hidden = !one.firstChild.textContent.toLowerCase().includes(target.value.toLowerCase());
      block.hidden = charts.every((one) => one.hidden);
    }
  });
}
