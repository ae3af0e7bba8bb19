// Which groups are listed.

const GROUPS_A_PAGE = 5;

const callsTools = (episode) => episode.turns.some((turn) => turn.extras.some(([label]) => label.endsWith("call")));
const differ = (group) => [...group.baselines.values()].some(({ least, most }) => most > least);
const stands = (side) => (episode, group) => episode.scores.some((score) => standing(score, group) === side);
const SHOW = {
  "All episodes": () => true,
  "Rewards differ in the group": (episode, group) => differ(group),
  "Rewards are all the same": (episode, group) => group.best >= group.worst && !differ(group),
  "Above the baseline": stands("above"),
  "Below the baseline": stands("below"),
  "Not scored": (episode) => episode.reward == null,
  "With tool calls": callsTools,
  "With branches or new contexts": ({ calls }) => calls.some((call, i) => i > 0 && call.parent !== calls[i - 1].turn),
};
const ORDER = {
  "Latest first": (a, b) => b.step - a.step,
  "Earliest first": (a, b) => a.step - b.step,
  "Highest reward": (a, b) => b.best - a.best,
  "Lowest reward": (a, b) => a.worst - b.worst,
  "Longest": (a, b) => b.longest - a.longest,
};

// By the advantage that training gave it or else, as when it is held out, by the mean of its group.
function standing({ role, reward, training }, group) {
  const { mean: baseline, least, most } = group.baselines.get(role);
  const lead = training?.advantage ?? (reward == null || least === most ? 0 : (training?.reward ?? reward) - baseline);
  return lead > 0 ? "above" : lead < 0 ? "below" : "";
}

// Of the whole group, if the log has that.
function baseline(scores) {
  const logged = scores.find((score) => score.training)?.training;
  if (logged) return { mean: logged.group_mean, least: logged.group_min, most: logged.group_max, size: logged.group_size, whole: true };
  const rewards = scores.map((score) => score.reward).filter((reward) => reward != null);
  return { mean: mean(rewards), least: Math.min(...rewards), most: Math.max(...rewards) };
}

function prepared(group, run, split) {
  const scores = group.episodes.flatMap((episode) => episode.scores);
  const rewards = scores.map((score) => score.reward).filter((reward) => reward != null);
  const roles = unique(scores.map((score) => score.role));
  const baselines = new Map(roles.map((role) => [role, baseline(scores.filter((score) => score.role === role))]));
  const setting = (name) => (split === "training" && Number(run.config.get(name))) || 0;
  return {
    ...group, run, split, baselines,
    size: Math.max(...[...baselines.values()].map(({ size }) => size ?? setting("num_generations"))),
    inStep: group.step_episodes ?? setting("num_generations") * setting("prompts_per_step"),
    renderedLength: [...group.rendered].length,
    best: Math.max(-Number.MAX_VALUE, ...rewards),
    worst: Math.min(Number.MAX_VALUE, ...rewards),
    longest: Math.max(...group.episodes.map((episode) => messageTexts(episode.turns).join("").length)),
  };
}

// The list is a sample, so what it lacks may still have happened. The metrics count every episode.
function sampleNotes(runs, groups) {
  const notes = new Map();
  for (const run of runs) {
    const own = groups.filter((group) => group.run === run);
    const last = own.filter((group) => group.step === own.at(-1).step);
    const held = sum(last.map((group) => group.episodes.length));
    const { step = [], value } = run.curves.get(`stop_reason/${view.stop}`) ?? {};
    const steps = view.split === "training" ? step.filter((_, i) => value[i] > 0) : [];
    const note = [
      last[0]?.inStep > held && `This page holds ${held} of a step's ${last[0].inStep} episodes, and the filters see only those.`,
      steps.length > 0 && `Among all episodes, "${view.stop}" first occurs at step ${steps[0]} and last at step ${steps.at(-1)}.`,
    ].filter(Boolean).join(" ");
    if (note) notes.set(note, [...(notes.get(note) ?? []), run.name]);
  }
  return [...notes].map(([note, names]) => element("p", "note sample", names.length < runs.length && `${names.join(", ")}: `, note));
}

function offerRollouts(runs) {
  const groups = runs.flatMap((run) =>
    Object.entries(run.groups).flatMap(([split, some]) => some.map((group) => prepared(group, run, split))));
  const offer = (id, names) => byId(id).append(...names.map((name) => new Option(name, name)));
  offer("run", runs.map((run) => run.name));
  offer("split", ["training", "held out"].filter((split) => groups.some((group) => group.split === split)));
  const counts = runs.flatMap((run) => [...run.curves].filter(([, { value }]) => value.some(Boolean)).map(([name]) => name));
  const reasons = [...groups.flatMap((group) => group.episodes.map((episode) => episode.stop_reason)),
    ...counts.map((name) => name.match(/^stop_reason\/(.+)/)?.[1])];
  offer("stop", unique(reasons).filter(Boolean));
  offer("show", Object.keys(SHOW));
  offer("order", Object.keys(ORDER));
  byId("run").hidden = runs.length === 1;
  byId("filters").hidden = groups.length === 0;
  for (const button of document.querySelectorAll(".pager button")) {
    button.addEventListener("click", () => {
      choose({ page: button.value > 1 ? button.value : "" });
      if (button.closest("footer")) byId("rollouts").scrollIntoView();
    });
  }
  return groups;
}

function showRollouts(shownRuns, all) {
  const runs = shownRuns.filter((run) => !view.run || run.name === view.run);
  const groups = all.filter((group) => group.split === view.split && runs.includes(group.run));
  const search = view.search && new RegExp(`(${view.search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  const matches = (episode, group) => SHOW[view.show](episode, group) && (!view.stop || episode.stop_reason === view.stop)
    && (!search || textsOf(episode, group).some((text) => search.test(text)));
  const found = groups.filter((group) => inRange(group.step) && group.episodes.some((episode) => matches(episode, group)))
    .sort(ORDER[view.order]);
  const pages = Math.ceil(found.length / GROUPS_A_PAGE);
  const number = Math.max(1, Math.min(view.page, pages));
  const first = (number - 1) * GROUPS_A_PAGE;
  const page = found.slice(first, first + GROUPS_A_PAGE).map((group) => showGroup(group, search, matches));
  byId("sample").replaceChildren(...sampleNotes(runs, groups));
  byId("groups").replaceChildren(...(page.length ? page : [quiet(all.length ? "No rollout matches." : "No rollout has been logged.")]));
  for (const pager of document.querySelectorAll(".pager")) {
    const [count, previous, next] = pager.children;
    pager.hidden = !page.length;
    count.textContent = `Prompts ${first + 1}–${first + page.length} of ${found.length}`;
    Object.assign(previous, { value: number - 1, disabled: number <= 1 });
    Object.assign(next, { value: number + 1, disabled: number >= pages });
  }
  reveal(byId("groups"));
}

// Enter in the search box goes from match to match, and on to the next page.
function nextMatch(event) {
  if (event.key !== "Enter") return;
  const current = byId("groups").querySelector("mark.current");
  const blocks = unique([...byId("groups").querySelectorAll("mark")].map((mark) => mark.closest(".text, .column")));
  let block = blocks[blocks.indexOf(current?.closest(".text, .column")) + 1];
  current?.classList.remove("current");
  if (!block) {
    const next = document.querySelector(".pager").lastElementChild;
    choose({ page: next.disabled ? "" : next.value });
    block = byId("groups");
  }
  block.querySelector("mark")?.classList.add("current");
  block.querySelector("mark")?.scrollIntoView({ block: "center" });
}
