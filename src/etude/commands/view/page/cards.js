// A prompt with its samples, from rows as the run saved them. A row may have only text.

const KNOWN = new Set([
  "step", "group", "sample", "prompt", "completion", "answer", "tokens", "truncated", "score", "kl_penalty",
  "reward", "scores", "feedback", "per_token", "teacher_prompt", "teacher_hint", "system", "thumbnails",
]);
const SIDES = new Map([["chosen", "Chosen"], ["rejected", "Rejected"], ["good", "Good reply"], ["bad", "Bad reply"]]);
const HINTS = { demonstration: "a right answer", feedback: "the feedback", context: "the context" };

const textBlock = (...parts) => el("div.text", {}, parts);
const fact = (name, value) => el("span", {}, `${name} `, el("b", {}, value));

// In older runs, a reward may have logged a value under one of the later names.
const isJudged = (row) => SIDES.has(row.preference?.side);
const isKnown = (row, name) => KNOWN.has(name) || (name === "played" && isPlayed(row))
  || (name === "advantage" && isNumber(row.advantage)) || (["preference", "pair"].includes(name) && isJudged(row));

const isOfPair = (row) => ["chosen", "rejected"].includes(row.preference?.side);
const nameOf = (row) => SIDES.get(row.preference?.side) ?? `Sample ${row.sample}`;

/** How far the model is on the right side, for a pair or for a labelled reply. */
function verdict(row) {
  if (!isJudged(row)) return null;
  const { margin, right } = row.preference;
  const word = right ? "right" : margin > -1e-5 && isNumber(margin) ? "tied" : "wrong";
  return [fact("margin", figures(margin)), el(`span.flag.${word}`, {}, word)];
}

/** What a reward or a method logged with a sample, as [name, text] pairs. */
function loggedOf(row) {
  const extra = Object.entries(row).filter(([name, value]) => !isKnown(row, name) && value != null);
  return extra.map(([name, value]) => [name, isNumber(value) ? figures(value) : asText(value)]);
}
const isLong = ([name, text]) => name.length + text.length > 40 || text.includes("\n");

function messagesOf(prompt) {
  return (Array.isArray(prompt) ? prompt : [{ role: "user", content: prompt }]).map((message) => {
    const { role, content, ...rest } = message?.constructor === Object ? message : { content: message };
    // Such as tool calls and thinking.
    const others = Object.entries(rest).filter(([, value]) => value != null).map(([key, value]) => `${key}: ${asText(value)}`);
    return { role: asText(role), text: [asText(content), ...others].join("\n").trim() };
  });
}

/** What the student read. A conversation's own system message wins over the run's. */
function promptOf(row) {
  const messages = messagesOf(row.prompt);
  const complete = !row.system || messages[0]?.role === "system";
  return complete ? messages : [{ role: "system", text: asText(row.system).trim() }, ...messages];
}

/** All that a search looks through. No match runs from one text into the next. */
function searchable(row) {
  const messages = [...promptOf(row), ...messagesOf(row.teacher_prompt ?? "")].map((message) => message.text);
  const logged = Object.entries(row).filter(([name]) => !isKnown(row, name)).map(([, value]) => value);
  // Where a long reply's text was shortened, its tokens may hold more of it.
  const tokens = row.per_token?.left_out && row.per_token.text.toSpliced(row.per_token.left_out[0], 0, "\0").join("");
  return [row.completion, tokens, ...textsOfTurns(row), ...messages, row.answer, ...Object.values(row.feedback ?? {}), ...logged].map(asText).join("\0");
}

/** Text with its images in their places. The first of a step's `rows` to have one holds it. */
function pictured(text, rows) {
  return textBlock(text?.split(/(<image:[0-9a-f]{16}>)/).map((part, n) => {
    const src = n % 2 && rows.find((row) => row.thumbnails?.[part])?.thumbnails[part];
    return /^data:image\/jpeg;base64,/.test(src) ? el("img.picture", { src, alt: part }) : part;
  }));
}

function promptHead(title, row, rows, more) {
  const messages = promptOf(row);
  const last = messages.pop();
  const earlier = messages.map(({ role, text }) => [el("div.role", {}, role), pictured(text, rows)]);
  return el("div.prompt", {},
    el("h3", {}, title),
    el("div", {},
      messages.length > 0 && el("details", {}, el("summary", {}, counted(messages.length, "earlier message")), earlier),
      pictured(last?.text, rows),
    ),
    row.answer != null && el("p.text.faint", {}, fact("answer", asText(row.answer))),
    isPlayed(row) && row.played.tools && el("p.text.faint", {}, fact("tools", row.played.tools.join(", "))),
    more,
  );
}

/** The teacher's prompt, with what the student's lacks picked out. */
function teacherPrompt(row) {
  const students = promptOf(row);
  const messages = messagesOf(row.teacher_prompt);
  return textBlock(messages.map(({ role, text }) => {
    const alike = students.findLast((message) => message.role === role && text.includes(message.text));
    // Older rows lack the student's system message, which only a context changes.
    const shared = alike?.text ?? (role === "system" && row.teacher_hint !== "context" ? text : "");
    const short = alike && shared.length > 240 ? `${shared.slice(0, 80)} [… as above …] ${shared.slice(-80)}` : shared;
    const at = text.indexOf(shared);
    const parts = [el("ins", {}, text.slice(0, at)), short, el("ins", {}, text.slice(at + shared.length))];
    return el("div", {}, messages.length > 1 && el("span.role", {}, `${role} `), parts);
  }));
}

function beside(row) {
  // A game's feedback is its last words, which are under its last turn.
  const isNew = ([name, text]) => name !== "env" || !textsOfTurns(row).includes(text);
  const feedback = Object.entries(row.feedback ?? {}).filter(isNew).map(([name, text]) => [`Feedback from ${name}`, text]);
  const notes = [...feedback, ...loggedOf(row).filter(isLong)];
  if (!notes.length && !row.teacher_prompt) return null;
  const hint = Object.hasOwn(HINTS, row.teacher_hint) ? `, with ${HINTS[row.teacher_hint]}` : "";
  return el("aside", {},
    notes.map(([title, text]) => [el("h4", {}, title), textBlock(asText(text))]),
    row.teacher_prompt && [el("h4", {}, `Teacher's prompt${hint}`), teacherPrompt(row)],
  );
}

/** The characters up to the end of the thinking, which may never come. */
function thinkingLength(text) {
  const closed = text.lastIndexOf("</think>");
  const end = closed < 0 ? 0 : closed + "</think>".length;
  return /^[ \t]*<think>/m.test(text.slice(end)) ? text.length : end;
}

function reply(row, palette) {
  const [tokens, text] = [row.per_token, asText(row.completion ?? "")];
  const length = (tokens?.text ?? text).length;
  const split = tokens ? tokens.text.filter((_, n) => placeOf(tokens, n) < tokens.thinking).length : thinkingLength(text);
  const part = (start, stop) => (tokens ? tokenRun(row, start, stop, palette) : textBlock(text.slice(start, stop)));
  const size = tokens ? counted(tokens.thinking ?? 0, "token") : counted(split, "character");
  const summary = el("summary", {}, `Thinking, ${size}${text.includes("</think>") ? "" : ", never closed"}`);
  return el("div.reply", {},
    split > 0 && el("details.thinking", { open: state.unfold }, summary, part(0, split)),
    split < length && part(split, length),
    Boolean(tokens?.middle) && el("p.note", {},
      `Tokens ${whole(tokens.left_out[0] + 1)} to ${whole(tokens.left_out[1])} are underlined: only their text was saved.`),
    !length && el("p.note", {}, "An empty reply."),
    uncoloured(row, palette),
  );
}

function uncoloured(row, palette) {
  const why = row.per_token ? `Not coloured: this sample has no ${palette.label}.` : "Only the text of this sample was saved.";
  const given = isJudged(row) && !row.per_token; // the data's replies never have colours
  return palette.limit && !given && !valuesOf(row, palette.name) && el("p.note", {}, why);
}

/** The advantage, if every token has the same. Older rows have it only by token. */
function advantageOf(row) {
  if (isNumber(row.advantage)) return row.advantage;
  if (isPlayed(row) && row.played.turns.some((turn) => "advantage" in turn)) return null;
  const advantages = [...new Set(row.per_token?.advantage?.filter(isNumber))];
  return advantages.length === 1 ? advantages[0] : null;
}

/** `head` is the row whose prompt stands above it. `more` follows its facts. */
function sampleCard(title, row, head, palette, more) {
  const scores = Object.entries(row.scores ?? {});
  const numbers = [
    [scores.length ? "implicit reward" : "score", isJudged(row) && row.preference.score],
    ["reward", row.reward], ["score", row.score], ["KL penalty", row.kl_penalty],
    ...(scores.length > 1 || scores[0]?.[1] !== (row.score ?? row.reward) ? scores : []),
    ["advantage", advantageOf(row)], ["turns", isPlayed(row) ? row.played.turns.length : null],
    ["teacher KL", mean(row.per_token?.teacher_kl ?? [])], ["tokens", row.tokens],
  ].filter(([, value]) => isNumber(value));
  const silent = scores.filter(([, value]) => !isNumber(value)).map(([name]) => name);
  const unscored = scores.length > 0 && !isNumber(row.reward);
  return el("article.sample", {},
    el("div.facts", {},
      el("b", {}, title),
      numbers.map(([name, value]) => fact(name, figures(value))),
      scores.length > 1 && silent.map((name) => fact(name, "no score")),
      loggedOf(row).filter((pair) => !isLong(pair)).map(([name, text]) => el("span", {}, `${name} `, el("b.text", {}, text))),
      unscored && el("span.flag", {}, "not scored"),
      row.truncated && el("span.flag", {}, "cut off"),
      more,
    ),
    isPlayed(row) ? conversation(row, head, palette) : reply(row, palette),
    beside(row),
  );
}

/** Mark the matches, even those that span tokens, and unfold what hides them. */
function markMatches(root, pattern) {
  for (const block of root.querySelectorAll(".text")) {
    const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
    let [node, passed] = [walker.nextNode(), 0];
    const at = (offset) => {
      while (passed + node.length < offset) [passed, node] = [passed + node.length, walker.nextNode()];
      return [node, offset - passed];
    };
    for (const match of block.textContent.matchAll(new RegExp(pattern, "gi"))) {
      const range = new Range();
      range.setStart(...at(match.index));
      range.setEnd(...at(match.index + match[0].length));
      CSS.highlights.get("found").add(range);
      block.closest("details")?.setAttribute("open", "");
    }
  }
}
