// An episode played against tools, a game or an agent. Only the policy's turns have tokens and colours.

// In other runs, a reward may have logged a value of this name.
const isPlayed = (row) => Array.isArray(row.played?.turns);

const callText = ({ name, arguments: given }) => `${asText(name)} ${asText(given)}`;
const messageText = ({ content, calls = [] }) => [asText(content), ...calls.map(callText)].filter(Boolean).join("\n");

function textsOfTurns(row) {
  if (!isPlayed(row)) return [];
  const texts = ({ text, calls = [], fork = [], response = [] }) => [text, ...calls.map(callText), ...[...fork, ...response].map(messageText)];
  return [...row.played.turns.flatMap(texts), row.played.crash];
}

const labelled = (name, label, text) => el(name, {}, el("span.role", {}, label), textBlock(text));

function told(message, remark = "") {
  const label = message.role === "tool" ? `result of ${asText(message.name ?? "tool")}` : asText(message.role);
  return labelled("div.told", label + remark, messageText(message));
}

const posed = (title, messages) => el("details.posed", {}, el("summary", {}, title), messages.map((message) => told(message)));

/** A turn as a sample of its own, with those of its tokens that were saved. */
function turnAsRow(row, number) {
  const [{ turns }, tokens] = [row.played, row.per_token];
  const { text, tokens: length } = turns[number];
  const start = turns.slice(0, number).reduce((sum, turn) => sum + turn.tokens, 0);
  const [cut, resumed] = tokens?.left_out ?? [0, 0];
  const saved = (place) => (place <= cut ? place : Math.max(cut, place - (resumed - cut)));
  const [from, to] = [saved(start), saved(start + length)];
  if (!tokens?.turns || from === to) return { completion: text };
  const { turns: marks, left_out: _, ...lists } = tokens;
  const sliced = Object.entries(lists).map(([name, value]) => [name, Array.isArray(value) ? value.slice(from, to) : value]);
  const missing = to - from < length && { left_out: [Math.max(0, cut - start), Math.min(length, resumed - start)] };
  return { completion: text, per_token: { ...Object.fromEntries(sliced), ...marks[number], ...missing } };
}

function turnCard(row, number, palette) {
  const { text, calls = [], response = [], fork, reward, advantage, truncated, malformed } = row.played.turns[number];
  const [turnRow, last] = [turnAsRow(row, number), number === row.played.turns.length - 1];
  const crashed = last && row.played.crash != null && !response.length; // older rows give it a reward of 0
  const numbers = [["reward", !crashed && reward], ["advantage", advantageOf(row) === null && (advantage ?? advantageOf(turnRow))]];
  // The sample says once why it has no colours.
  const colours = palette.limit && valuesOf(turnRow, palette.name) ? palette : { name: "none" };
  return el("div.turn", {},
    fork && posed(`Fork: a new prompt of ${counted(fork.length, "message")}`, fork),
    el("div.facts", {},
      el("span.role", {}, `Turn ${number + 1}`),
      numbers.filter(([, value]) => isNumber(value)).map(([name, value]) => fact(name, figures(value))),
      truncated && el("span.flag", {}, "cut off"),
      malformed && el("span.flag", {}, "malformed call"),
      row.per_token && !turnRow.per_token && el("span", {}, "only its text was saved"),
    ),
    (turnRow.per_token || text || !calls.length) && reply(turnRow, colours),
    turnRow.per_token?.left_out && el("details", {}, el("summary", {}, "The turn as text"), textBlock(text)),
    calls.map((call) => labelled("div.call", "calls", callText(call))),
    response.map((message) => told(message, last ? ", never read" : "")),
  );
}

function conversation(row, head, palette) {
  const { turns, crash } = row.played;
  const promptMessages = promptOf(row).map(({ role, text }) => ({ role, content: text }));
  return el("div.turns", {},
    turns.length > 0 && asText(promptOf(row)) !== asText(promptOf(head)) && posed("This episode has another prompt", promptMessages),
    turns.map((_, number) => turnCard(row, number, palette)),
    crash != null && labelled("div.told.crash", "The environment crashed", asText(crash)),
    turns.length > 0 && uncoloured(row, palette),
  );
}
