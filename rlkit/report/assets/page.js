function showRun(run) {
  const progress = run.max_steps ? `step ${run.step} of ${run.max_steps}` : run.step > 0 && `step ${run.step}`;
  const facts = [run.recipe, run.config.get("model"), progress].filter(Boolean).join(" · ");
  return element("div", "",
    element("div", "run", swatch(run.color, element("b", "", run.name)), quiet(facts)),
    run.thinned.length > 0 && element("p", "note thinned", `Thinned to keep this page quick. ${run.thinned.join(" ")}`),
    run.unscored.map((text) => element("p", "note unscored", text)),
    run.damaged.map((text) => element("p", "note damaged", text)));
}

// The settings in which the runs differ come first.
function showConfig(runs) {
  const values = (name) => runs.map((run) => run.config.get(name) ?? "");
  const differs = (name) => unique(values(name)).length > 1;
  const names = unique(runs.flatMap((run) => [...run.config.keys()])).sort((a, b) => differs(b) - differs(a));
  const row = (tag, className, cells) => element("tr", className, cells.map((cell) => element(tag, "", cell)));
  byId("config").hidden = names.length === 0;
  byId("settings").append(
    row("th", "", ["setting", ...runs.map((run) => run.name)]),
    ...names.map((name) => row("td", differs(name) ? "differs" : "", [name, ...values(name)])));
}

const report = JSON.parse(byId("data").textContent);
report.runs.forEach((run, number) => {
  run.color = colorOf(number);
  // Maps, because a metric may be called "constructor".
  for (const key of ["curves", "evaluation", "config"]) run[key] = new Map(Object.entries(run[key]));
  for (const key of ["curves", "evaluation"]) run.last[key] = new Map(Object.entries(run.last[key]));
});
document.title = `${report.runs.map((run) => run.name).join(", ")} · rlkit report`;
byId("made").textContent = `As of ${report.made}`;
byId("runs").append(...report.runs.map(showRun));
for (const show of [showHeadline, showRollouts, showCurves, showConfig]) show(report.runs);
