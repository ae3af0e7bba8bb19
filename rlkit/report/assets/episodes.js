// One group and its episodes. Each text that `marked` or `sampledText` shows is among those that `textsOf` gives to the search.

const DARKEST_LOG_PROB = -5;

const outputOf = (call) => call.tokens.join("") + call.output;
const messageTexts = (messages) => messages.flatMap((x) => [x.text, ...x.extras.map(([, text]) => text)]);
const columnTexts = (episode) => episode.columns.map(([name, value]) => `${name}: ${value}`);
const showsCalls = (episode) => view.as === "tokens" && episode.calls.length > 0;
const showsMessages = (episode) => !(showsCalls(episode) && episode.complete);

function textsOf(episode, group) {
  const calls = showsCalls(episode) ? episode.calls : [];
  const turns = showsMessages(episode) ? episode.turns : [];
  if (view.sampled) return [...calls.map(outputOf), ...messageTexts(turns.filter((turn) => turn.role === "assistant"))];
  const messages = messageTexts([...group.prompt, ...(showsMessages(episode) ? episode.prompt : []), ...turns]);
  const raw = [view.as === "tokens" ? group.rendered : "", ...calls.flatMap((call) => [call.input, outputOf(call)])];
  return [group.task, ...columnTexts(episode), ...messages, ...raw];
}

// `search` has one capture group, so the odd pieces are its matches.
const pieces = (text, search) => (search ? text.split(search).map((x, i) => (i % 2 ? element("mark", "", x) : x)) : [text]);
const marked = (text, search, className = "") => text && element("div", `text ${className}`, pieces(text, search));
const folded = (summary, ...content) => element("details", "", element("summary", "quiet", summary), content);

function showPictures(names, { run }) {
  const picture = (name) => (run.thumbnails.has(name)
    ? Object.assign(element("img", ""), { src: run.thumbnails.get(name), alt: "A picture that the model was given" })
    : element("span", "tag off", "a picture"));
  return names.length > 0 && element("div", "pictures", names.map(picture));
}

// The tokens, shaded, and then the text of those that the log does not list. A match can span several.
function sampledText(call, search) {
  const found = outputOf(call).split(search || /$^/).flatMap((text, i) => Array(text.length).fill(i % 2 === 1));
  let start = 0;
  const written = (text) => {
    const runs = [];
    text.split("").forEach((unit, i) => {
      if (runs.at(-1)?.mark !== found[start + i]) runs.push({ mark: found[start + i], text: "" });
      runs.at(-1).text += unit;
    });
    start += text.length;
    return runs.map((run) => (run.mark ? element("mark", "", run.text) : run.text));
  };
  const spans = [];
  let together = [];
  call.tokens.forEach((token, i) => {
    together.push(call.log_probs[i]);
    if (!token) return; // A part of a character, which the next token completes.
    const span = element("span", token.trim() || !token.includes("\n") ? "token" : "token break", written(token));
    if (!together.includes(null) && !together.includes(undefined)) {
      const logProb = Number(sum(together).toFixed(3));
      span.style.background = `rgb(var(--shade) / ${0.75 * Math.min(1, logProb / DARKEST_LOG_PROB)})`;
      span.title = `log-prob ${logProb}, probability ${figure(Math.exp(logProb))}${together.length > 1 ? `, in ${together.length} tokens` : ""}`;
    }
    spans.push(span);
    together = [];
  });
  const text = element("div", "text output", spans, written(call.output));
  const readout = spans.length > 0 && steppable(text, "Sampled tokens", spans.length, (i) => {
    text.querySelector(".current")?.classList.remove("current");
    spans[i]?.classList.add("current");
    spans[i]?.scrollIntoView({ block: "nearest" });
    return `${JSON.stringify(spans[i]?.textContent)}: ${spans[i]?.title}`;
  });
  return [text, readout];
}

// All that a call read and wrote. Call 0 is the group's prompt.
function wholeText(turn, calls, group, depth = 0) {
  const call = calls.find((one) => one.turn === turn);
  if (turn === 0 || !call || depth > calls.length) return turn === 0 ? group.rendered : "";
  const before = wholeText(call.parent || call.base, calls, group, depth + 1);
  return (call.parent ? before : [...before].slice(0, call.shared).join("")) + call.input + outputOf(call);
}

// What a new context has in common with an earlier one is logged once, and spelt out when it is asked for.
function sharedStart(call, calls, group) {
  if (!call.shared || (call.base === 0 && !call.input && call.shared === group.renderedLength)) return null;
  const fold = folded(`Starts like ${call.base ? `call ${call.base}` : "the group's prompt"}, for ${counted(call.shared, "character")}`);
  fold.addEventListener("toggle", () => {
    const text = [...wholeText(call.base, calls, group)].slice(0, call.shared).join("");
    fold.append(marked(text || "That text is not in this page.", null, "input"));
  }, { once: true });
  return fold;
}

// A call stands under the one that it continues. Where several continue the same call, each starts a branch.
function showCalls({ calls, num_calls: total }, group, search, searchAll) {
  const ofPrompt = group.prompt.flatMap((message) => message.pictures);
  const isChild = (call) => call.parent < call.turn && calls.some((other) => other.turn === call.parent);
  const show = (call, label) => {
    const children = calls.filter((other) => isChild(other) && other.parent === call.turn);
    const node = element("div", call.trained ? "call" : "call untrained",
      (total > 1 || call.role) && element("div", "role",
        element("b", "", `call ${call.turn}`), call.role && element("span", "tag", call.role),
        !call.trained && element("span", "tag off", call.lost ? "never arrived: not trained" : "not trained"),
        [label, `${call.input_length} tokens in, ${call.output_length} out`].filter(Boolean).join(" · ")),
      sharedStart(call, calls, group), marked(call.input.replace(/^\n/, ""), searchAll, call.input[0] === "\n" ? "input break" : "input"),
      `${call.pictures}` !== `${call.turn === calls[0].turn ? ofPrompt : ""}` && showPictures(call.pictures, group), sampledText(call, search));
    if (children.length === 1) return [node, ...show(children[0])];
    return [node, ...children.map((child) => element("div", "branch", show(child, `branch from call ${call.turn}`)))];
  };
  const contexts = calls.filter((call) => !isChild(call)).map((call, i) => element("div", "context", show(call, i > 0 && "new context")));
  return [...contexts, total > calls.length && quiet(`${counted(total - calls.length, "more call")} not logged`)];
}

function showMessages(messages, group, search, searchAll) {
  return messages.map(({ role, text, extras, pictures }) => {
    const own = role === "assistant" ? search : searchAll;
    const extra = ([label, body]) => element("div", "extra", element("div", "role", label), marked(body, own));
    return element("div", role === "assistant" ? "" : "other",
      messages.length > 1 && element("div", "role", role),
      extras.filter(([label]) => label === "reasoning").map(extra),
      showPictures(pictures, group), marked(text, own),
      extras.filter(([label]) => label !== "reasoning").map(extra));
  });
}

function showScore(score, group) {
  const { role, reward, rewards, training } = score;
  const shaped = training?.reward != null && figure(training.reward) !== figure(reward);
  const parts = role && rewards.length === 1 ? [] : rewards.map(([name, value]) => quiet(`${name}: ${figure(value)}`));
  const total = element("span", `score ${role && standing(score, group)}`,
    element("b", "reward", role && `${role}: `, reward == null ? "not scored" : `reward ${figure(reward)}`),
    shaped && quiet(` shaped to ${figure(training.reward)}`), training?.advantage != null && quiet(` advantage ${figure(training.advantage)}`));
  return [total, ...parts];
}

const showColumns = (texts, search) => texts.map((text) => element("span", "column quiet", pieces(text, search)));

function showEpisode(episode, group, search, matches, shared) {
  const searchAll = !view.sampled && search;
  const calls = showsCalls(episode) && showCalls(episode, group, search, searchAll);
  const messages = showsMessages(episode) && [...showMessages(episode.turns, group, search, searchAll), calls && folded("Sampled tokens", calls)];
  const edge = episode.scores.length === 1 ? standing(episode.scores[0], group) : "";
  return element("article", `episode ${edge} ${matches(episode, group) ? "" : "unmatched"}`,
    element("header", "", episode.scores.map((score) => showScore(score, group)), [episode.stop_reason && `ended: ${episode.stop_reason}`, episode.num_calls > 1 && counted(episode.num_calls, "call")].map(quiet),
      showColumns(columnTexts(episode).filter((text) => !shared.includes(text)), searchAll)),
    messages && episode.prompt.length > 0 && element("div", "prompt", quiet("Its own prompt"), showMessages(episode.prompt, group, searchAll, searchAll)),
    element("div", "turns", messages || calls));
}

function showGroup(group, search, matches) {
  const searchAll = !view.sampled && search;
  const columns = group.episodes.map(columnTexts);
  const shared = columns[0].filter((text) => columns.every((own) => own.includes(text)));
  const means = [...group.baselines].map(([role, { mean: value, whole }]) =>
    `mean reward${role && ` of ${role}`} ${figure(value)}${whole || group.size <= group.episodes.length ? "" : " in those shown"}`);
  const sample = group.size > group.episodes.length && `${group.episodes.length} of its ${group.size} episodes`;
  const long = group.episodes.some((episode) => episode.calls.length > 1 || episode.turns.length > 1);
  return element("div", "group",
    element("div", "legend", swatch(group.run.color, group.run.name), [`step ${group.step}`, ...means, sample].map(quiet),
      showColumns([group.task, ...shared].filter(Boolean), searchAll)),
    element("div", "prompt", showMessages(group.prompt, group, searchAll, searchAll)),
    view.as === "tokens" && group.rendered && element("div", "rendered", folded("The prompt as the model saw it", marked(group.rendered, searchAll, "input"))),
    element("div", long ? "episodes wide" : "episodes", group.episodes.map((episode) => showEpisode(episode, group, search, matches, shared))));
}

// Opens what hides a match, and scrolls each box to its first.
function reveal(parent) {
  const marks = [...parent.querySelectorAll("mark")];
  for (const mark of marks) mark.closest("details")?.setAttribute("open", "");
  for (const selector of [".text, .column", ".turns"]) {
    for (const box of unique(marks.map((mark) => mark.closest(selector)))) {
      if (!box || box.scrollHeight <= box.clientHeight) continue;
      box.scrollTop += box.querySelector("mark").getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 3;
    }
  }
}
