// Which charts there are. A series is what one colour stands for: a run, or the seeds of one config.
// A `source` is "curves", whose band is the range of the steps in a point, or "evaluation", whose band is an interval.

function valueAt({ step, value }, at) {
  const i = step.findIndex((own) => own >= at);
  if (step[i] === at) return value[i];
  if (i <= 0 || value[i] == null || value[i - 1] == null) return null;
  return value[i - 1] + ((value[i] - value[i - 1]) * (at - step[i - 1])) / (step[i] - step[i - 1]);
}

// The mean of the seeds that reached each step, in a band from their least to their greatest value.
function overSeeds(curves) {
  const step = unique(curves.flatMap((curve) => curve.step)).sort((a, b) => a - b);
  const values = step.map((at) => curves.map((curve) => valueAt(curve, at)).filter((value) => value != null));
  const each = (reduce) => values.map((some) => (some.length ? reduce(...some) : null));
  return { step, value: values.map(mean), low: each(Math.min), high: each(Math.max), seeds: values.map((some) => some.length) };
}

function stepSpan(runs) {
  const ends = runs.flatMap((run) => [...run.curves.values(), ...run.evaluation.values()])
    .flatMap(({ step }) => [step[0], step.at(-1)]);
  const [first, last] = [view.from || Math.min(...ends), view.to || Math.max(...ends)].map(Number);
  return [first, Math.max(first, last)];
}

// The last value and, if it is held out, the first.
function summary(line, runs, source, name) {
  const { step, value } = runs[0].last[source].get(name);
  const final = line.step.length - 1;
  const start = source === "evaluation" && final > 0 && [element("span", "value", `first: ${reading(line, 0)}`), " → "];
  const end = (...last) => [start || [], element("span", "value", "last: ", last)].flat();
  if (line.seeds) return end(reading(line, final), line.seeds[final] < runs.length && `, of ${counted(line.seeds[final], "seed")}`);
  if (value == null) return end(element("b", "not-finite", `not finite since step ${step}`));
  const when = step < runs[0].last[source].get("step").value ? ` at step ${step}` : "";
  return end(source === "evaluation" ? reading(line, final) : figure(value), when);
}

function metricChart({ series, span, named }, source, name, title = name) {
  const lines = [];
  const legend = [];
  for (const one of series) {
    const runs = one.runs.filter((run) => run[source].has(name));
    if (!runs.length) continue;
    const curve = runs.length > 1 ? overSeeds(runs.map((run) => run[source].get(name))) : runs[0][source].get(name);
    const kind = source === "evaluation" && curve.step.length <= 40 && runs.length === 1 ? "points" : "line";
    lines.push({ ...curve, kind, name: one.name, color: one.color });
    legend.push(swatch(one.color, named && element("b", "", `${one.name} `), summary(curve, runs, source, name)));
  }
  return lines.length > 0 && chart(title, lines, legend, span);
}

const TIME_COLORS = ["#5fbfb4", "#9a8fd9", "#b8c0cc", "#e8b860", "#e38fa6", "#8fbf6a"];

function timeChart({ runs, span, named }, run) {
  const total = sum(run.time.map((part) => part.mean));
  const names = unique(runs.flatMap((other) => other.time.map((part) => part.name)));
  const lines = run.time.map((part) => ({ ...part, kind: "stack", color: TIME_COLORS[names.indexOf(part.name) % TIME_COLORS.length] }));
  const legend = lines.map((part) => swatch(part.color, `${part.name} ${Math.round((100 * part.mean) / total)}%`));
  return lines.length > 0 && chart(`Seconds a step${named ? ` in ${run.name}` : ""}: ${figure(total)} on average`, lines, legend, span);
}

function showHeadline(shown) {
  const { runs, series } = shown;
  // A run is judged by its reward or, if it has none, by its loss.
  const headline = (source, name, title) => {
    const judged = (run) => ["reward", "loss"].find((key) => run[source].has(key)) === name;
    const own = series.filter((one) => one.runs.some(judged));
    const intervals = own.map((one) => one.runs.length === 1 && one.runs[0].evaluation.get(name)?.low);
    const interval = source === "evaluation" && intervals.some(Boolean) ? ", with its 95% interval" : "";
    return metricChart({ ...shown, series: own }, source, name, `${title} ${name}${interval}`);
  };
  const accuracies = unique(runs.flatMap((run) => [...run.evaluation.keys()]))
    .filter((name) => /^(sets\/[^/]+\/)?rewards\/.+\/accuracy$/.test(name));
  const sameAsReward = (name) => runs.every(({ evaluation }) => `${evaluation.get(name)?.value}` === `${evaluation.get("reward")?.value}`);
  const charts = [
    ...["reward", "loss"].flatMap((name) => [headline("curves", name, "Training"), headline("evaluation", name, "Held-out")]),
    ...accuracies.filter((name) => accuracies.length > 1 || !sameAsReward(name))
      .map((name) => metricChart(shown, "evaluation", name, `Held-out accuracy: ${name.replace(/^sets\/|rewards\/|\/accuracy$/g, "")}`)),
    runs.length === 1 ? timeChart(shown, runs[0]) : metricChart(shown, "curves", "step_time", "Seconds a step"),
  ];
  removeCharts(byId("headline"));
  byId("headline").append(...charts.filter(Boolean));
}

function showCurves(shown) {
  const names = (source) => unique(shown.runs.flatMap((run) => [...run[source].keys()]));
  const prefixes = new Map([["training", []]]);
  const add = (prefix, one) => one && prefixes.set(prefix, [...(prefixes.get(prefix) ?? []), one]);
  for (const name of names("curves")) add(name.includes("/") ? `${name.split("/")[0]}/` : "training", metricChart(shown, "curves", name));
  if (shown.runs.length > 1) for (const run of shown.runs) add("time/", timeChart(shown, run));
  for (const name of names("evaluation")) add("held out", metricChart(shown, "evaluation", name));
  const blocks = [...prefixes].filter(([, charts]) => charts.length)
    .map(([prefix, charts]) => element("div", "", element("h3", "", prefix), element("div", "charts", charts)));
  removeCharts(byId("prefixes"));
  byId("prefixes").append(...(blocks.length ? blocks : [quiet("No step has been logged yet.")]));
}

function findCurves() {
  for (const block of byId("prefixes").querySelectorAll(":scope > div")) {
    const charts = [...block.querySelectorAll("figure")];
    for (const one of charts) one.hidden = !one.firstChild.textContent.toLowerCase().includes(view.metric.toLowerCase());
    block.hidden = charts.every((one) => one.hidden);
  }
}
