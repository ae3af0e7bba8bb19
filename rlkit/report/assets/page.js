// Settings that differ between any two runs, and say nothing of the method.
const INCIDENTAL = ["seed", "output_dir"];

function showRun(run, several) {
  const progress = run.max_steps ? `step ${run.step} of ${run.max_steps}` : run.step > 0 && `step ${run.step}`;
  const sameModel = several && unique(runs.map((one) => one.config.get("model"))).length === 1;
  const facts = [run.recipe, !sameModel && run.config.get("model"), progress].filter(Boolean).join(" · ");
  run.toggle = Object.assign(element("input", ""), { type: "checkbox", autocomplete: "off", hidden: !several });
  run.toggle.addEventListener("input", () => choose({ hide: runs.filter((one) => !one.toggle.checked).map((one) => one.name), page: "" }));
  run.label = swatch(run.color, element("b", "", run.name));
  return element("label", "run", run.toggle, run.label, quiet(facts));
}

function notesOn(run, several) {
  const note = (kind) => (text) => element("p", `note ${kind}`, several && element("b", "", `${run.name}: `), text);
  const thinned = run.thinned.length ? [`Thinned to keep this page quick. ${run.thinned.join(" ")}`] : [];
  return [...thinned.map(note("thinned")), ...run.unscored.map(note("unscored")), ...run.damaged.map(note("damaged"))];
}

// The runs of each config that was run with several seeds, and each other run alone.
function seedSets(all) {
  const method = (run) => JSON.stringify([run.recipe, [...run.config].filter(([name]) => !INCIDENTAL.includes(name)).sort()]);
  return unique(all.map(method)).map((one) => all.filter((run) => method(run) === one))
    .flatMap((set) => (unique(set.map((run) => run.config.get("seed"))).length === set.length ? [set] : set.map((run) => [run])));
}

// What the runs' names start with, as in "dapo-* (3 seeds)".
function nameOfSet([first, ...others]) {
  const size = [...first.name].findIndex((letter, i) => others.some((run) => [...run.name][i] !== letter));
  const start = size < 0 ? first.name : [...first.name].slice(0, size).join("");
  return others.length ? `${start ? `${start}*` : first.name} (${others.length + 1} seeds)` : first.name;
}

function shownNow() {
  const visible = runs.filter((run) => !view.hide.includes(run.name));
  const sets = view.average ? seedSets(runs) : runs.map((run) => [run]);
  sets.forEach((set, number) => set.forEach((run) => (run.color = colorOf(number))));
  const series = sets.map((set) => set.filter((run) => visible.includes(run))).filter((set) => set.length).map((set) => ({
    runs: set, color: set[0].color, name: nameOfSet(set),
  }));
  return { runs: visible, series, span: stepSpan(visible), named: runs.length > 1 };
}

function showConfig(shown) {
  const values = (name) => shown.map((run) => run.config.get(name));
  const kind = (name) => {
    if (unique(values(name).filter((value) => value !== undefined)).length > 1) return "differs";
    return values(name).includes(undefined) ? "partial" : "same";
  };
  const names = unique(shown.flatMap((run) => [...run.config.keys()])).sort((a, b) => INCIDENTAL.includes(a) - INCIDENTAL.includes(b));
  const headings = { differs: "Different", same: "The same in every run", partial: "Only in some of the runs" };
  const row = (name) => element("tr", kind(name), Object.assign(element("th", "", name), { scope: "row" }),
    kind(name) === "same" ? Object.assign(element("td", "", values(name)[0]), { colSpan: shown.length })
      : values(name).map((value, i) => {
        const cell = element("td", "", value ?? quiet("no such setting"));
        cell.dataset.run = shown[i].name;
        return cell;
      }));
  const bodies = Object.entries(headings).map(([one, heading]) => {
    const rows = names.filter((name) => kind(name) === one).map(row);
    const runNames = one === "same" ? [Object.assign(element("td", ""), { colSpan: shown.length })]
      : shown.map((run) => element("th", "name", swatch(run.color, run.name)));
    return rows.length > 0 && element("tbody", "", shown.length > 1 && element("tr", "heading", element("th", "", heading), runNames), rows);
  });
  byId("config").hidden = names.length === 0;
  byId("settings").replaceChildren(...bodies.filter(Boolean));
}

const { runs, made } = JSON.parse(byId("data").textContent);
for (const run of runs) {
  // Maps, because a metric may be called "constructor".
  for (const key of ["curves", "evaluation", "config", "thumbnails"]) run[key] = new Map(Object.entries(run[key]));
  for (const key of ["curves", "evaluation"]) run.last[key] = new Map(Object.entries(run.last[key]));
}
document.title = `${runs.map((run) => run.name).join(", ")} · rlkit report`;
byId("made").textContent = `As of ${made}`;
document.body.classList.toggle("several", runs.length > 1);
byId("runs").append(...runs.map((run) => showRun(run, runs.length > 1)));
byId("notes").append(...runs.flatMap((run) => notesOn(run, runs.length > 1)));
byId("average").closest("label").hidden = seedSets(runs).length === runs.length;
byId("search").addEventListener("keydown", nextMatch);

const groups = offerRollouts(runs);
const OF_RUNS = ["hide", "average"];
const OF_CHARTS = [...OF_RUNS, "from", "to"];
let shown;
drawnFrom(OF_CHARTS, () => {
  shown = shownNow();
  for (const run of runs) {
    run.toggle.checked = shown.runs.includes(run);
    run.label.firstChild.style.background = run.color;
  }
  showHeadline(shown);
  showCurves(shown);
});
drawnFrom([...OF_CHARTS, "metric"], findCurves);
drawnFrom([...OF_CHARTS, "search", "sampled", "run", "split", "show", "stop", "order", "as", "page"], () => showRollouts(shown.runs, groups));
drawnFrom(OF_RUNS, () => showConfig(shown.runs));
followView();
