const GROUPS_A_PAGE = 5;
const DARKEST_LOG_PROB = -5;

const callsTools = (episode) => episode.turns.some((turn) => turn.extras.some(([label]) => label.endsWith("call")));
const SHOW = {
  "All episodes": () => true,
  "Rewards differ in the group": (episode, group) => group.best > group.worst,
  "Rewards are all the same": (episode, group) => group.best === group.worst,
  "Above the group's mean": (episode, group) => standing(episode, group) === "above",
  "Below the group's mean": (episode, group) => standing(episode, group) === "below",
  "Not scored": (episode) => episode.reward == null,
  "With tool calls": callsTools,
};
const ORDER = {
  "Latest first": (a, b) => b.step - a.step,
  "Earliest first": (a, b) => a.step - b.step,
  "Highest reward": (a, b) => b.best - a.best,
  "Lowest reward": (a, b) => a.worst - b.worst,
  "Longest": (a, b) => b.longest - a.longest,
};

function standing({ reward }, { best, worst, mean }) {
  if (reward == null || best === worst || reward === mean) return "";
  return reward > mean ? "above" : "below";
}

const textOf = (messages) => messages.flatMap((x) => [x.text, ...x.extras.map(([, text]) => text)]).join("\n");

function prepared(group, run, split) {
  const rewards = group.episodes.map((episode) => episode.reward).filter((reward) => reward != null);
  for (const episode of group.episodes) {
    const columns = episode.columns.map(([, text]) => text);
    episode.searched = [group.task, textOf([...group.prompt, ...episode.prompt, ...episode.turns]), ...columns].join("\n");
  }
  return {
    ...group, run, split,
    mean: rewards.length ? rewards.reduce((a, b) => a + b) / rewards.length : null,
    best: Math.max(-Number.MAX_VALUE, ...rewards),
    worst: Math.min(Number.MAX_VALUE, ...rewards),
    longest: Math.max(...group.episodes.map((episode) => textOf(episode.turns).length)),
  };
}

// `search` has one capture group, so the odd pieces are its matches.
function marked(text, search) {
  return element("div", "text", search ? text.split(search).map((x, i) => (i % 2 ? element("mark", "", x) : x)) : text);
}

function shaded({ tokens, log_probs: logProbs }) {
  return element("div", "text", tokens.map((token, i) => {
    const span = element("span", "token", token.replaceAll("\n", "↵\n"));
    const logProb = logProbs[i];
    if (logProb == null) return span;
    span.style.background = `rgb(var(--shade) / ${0.75 * Math.min(1, logProb / DARKEST_LOG_PROB)})`;
    span.title = `log-prob ${logProb}, probability ${figure(Math.exp(logProb))}`;
    return span;
  }));
}

function showMessages(messages, search) {
  return messages.map(({ role, text, extras }) => {
    const extra = ([label, body]) => element("div", "extra", element("div", "role", label), marked(body, search));
    return element("div", role === "assistant" ? "" : "other",
      messages.length > 1 && element("div", "role", role),
      extras.filter(([label]) => label === "reasoning").map(extra),
      text && marked(text, search),
      extras.filter(([label]) => label !== "reasoning").map(extra));
  });
}

const pairs = (items, show = String) => items.map(([name, value]) => `${name}: ${show(value)}`);
const clipped = (text) => (text.length > 300 ? `${text.slice(0, 300)}…` : text);

function showEpisode(episode, group, search, matches, shared) {
  const { turns, tokens, reward } = episode;
  const shade = byId("shade").checked && tokens.length > 0;
  // The tokens replace the text only if they spell it: the log keeps the first 1,024, and a character can span two.
  const inPlace = shade && !search && turns.length === 1 && !turns[0].extras.length && tokens.join("").startsWith(turns[0].text);
  const body = inPlace ? [shaded(episode)] : showMessages(turns, search);
  if (shade && !inPlace) {
    body.push(element("details", "", element("summary", "quiet", `${tokens.length} sampled tokens`), shaded(episode)));
  }
  const own = pairs(episode.columns, clipped).filter((text) => !shared.includes(text));
  return element("article", `episode ${standing(episode, group)} ${matches(episode, group) ? "" : "unmatched"}`,
    element("header", "",
      element("b", "reward", reward == null ? "not scored" : `reward ${figure(reward)}`),
      [...pairs(episode.rewards, figure), ...own, episode.stop_reason && `ended: ${episode.stop_reason}`].map(quiet)),
    episode.prompt.length > 0 && element("div", "prompt", quiet("Its own prompt"), showMessages(episode.prompt, search)),
    element("div", "turns", body));
}

function showGroup(group, search, matches) {
  const columns = group.episodes.map((episode) => pairs(episode.columns, clipped));
  const shared = columns[0].filter((text) => columns.every((own) => own.includes(text)));
  const facts = [`step ${group.step}`, group.task, `mean reward ${figure(group.mean)}`, ...shared];
  return element("div", "group",
    element("div", "legend", swatch(group.run.color, group.run.name), facts.map(quiet)),
    element("div", "prompt", showMessages(group.prompt, search)),
    element("div", "episodes", group.episodes.map((episode) => showEpisode(episode, group, search, matches, shared))));
}

function showRollouts(runs) {
  const groups = runs.flatMap((run) =>
    Object.entries(run.groups).flatMap(([split, some]) => some.map((group) => prepared(group, run, split))));
  const offer = (id, names) => byId(id).append(...names.map((name) => new Option(name, name)));
  offer("run", runs.map((run) => run.name));
  offer("split", ["training", "held out"].filter((split) => groups.some((group) => group.split === split)));
  offer("stop", unique(groups.flatMap((group) => group.episodes.map((episode) => episode.stop_reason))).filter(Boolean));
  offer("show", Object.keys(SHOW));
  offer("order", Object.keys(ORDER));
  byId("run").hidden = runs.length === 1;
  byId("filters").hidden = groups.length === 0;

  let first = 0;
  function draw(start) {
    first = start;
    const [text, run, split, show, stop, from, to, order] =
      ["search", "run", "split", "show", "stop", "from", "to", "order"].map((id) => byId(id).value);
    const search = text && new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
    const matches = (episode, group) =>
      SHOW[show](episode, group) && (!stop || episode.stop_reason === stop) && (!search || search.test(episode.searched));
    const found = groups
      .filter((group) => group.split === split && (!run || group.run.name === run))
      .filter((group) => (!from || group.step >= Number(from)) && (!to || group.step <= Number(to)))
      .filter((group) => group.episodes.some((episode) => matches(episode, group)))
      .sort(ORDER[order]);
    const page = found.slice(first, first + GROUPS_A_PAGE).map((group) => showGroup(group, search, matches));
    const nothing = groups.length ? "No rollout matches." : "No rollout has been logged.";
    byId("groups").replaceChildren(...(page.length ? page : [quiet(nothing)]));
    byId("count").textContent = page.length ? `Prompts ${first + 1}–${first + page.length} of ${found.length}` : "";
    byId("previous").disabled = first === 0;
    byId("next").disabled = first + GROUPS_A_PAGE >= found.length;
  }
  byId("filters").addEventListener("input", () => draw(0));
  byId("shade").addEventListener("input", () => draw(first));
  byId("previous").addEventListener("click", () => draw(first - GROUPS_A_PAGE));
  byId("next").addEventListener("click", () => draw(first + GROUPS_A_PAGE));
  draw(0);
}
