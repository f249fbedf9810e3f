// A reply's tokens: their colours, the legend, and the numbers behind each.

// Orange always means that training pushes a token down, or that the teacher would not say it.
const COLOURINGS = {
  teacher_kl: {
    label: "disagreement with the teacher", values: (tokens) => tokens.teacher_kl,
    hues: ["up", "down"], ends: ["agrees", "disagrees"], unit: " nats",
  },
  advantage: {
    label: "advantage", values: (tokens) => tokens.advantage,
    hues: ["down", "up"], ends: ["pushed down", "pushed up"], signed: true,
  },
  gap: {
    label: "teacher's log-prob − policy's",
    values: (tokens) => tokens.teacher_logprob?.map((value, n) => (isNumber(value) ? value - tokens.logprob[n] : null)),
    hues: ["down", "up"], ends: ["the teacher likes it less", "more"], signed: true,
  },
  surprise: {
    label: "the policy's surprise",
    values: (tokens) => tokens.logprob?.map((value) => (isNumber(value) ? -value : null)),
    hues: ["rare", "rare"], ends: ["likely", "unlikely"], unit: " nats",
  },
};

const valuesOf = (row, name) => row.per_token && COLOURINGS[name].values(row.per_token);

/** What some rows can be coloured by, and the chosen one's scale: a round number that few pass. */
function paletteFor(rows, reference) {
  const names = Object.keys(COLOURINGS).filter((name) => rows.some((row) => valuesOf(row, name)));
  const name = [...names, "none"].includes(state.colour) ? state.colour : (names[0] ?? "none");
  if (name === "none") return { names, name };
  const high = (some) => {
    const sizes = Float64Array.from(some.flatMap((row) => valuesOf(row, name) ?? []).filter(Boolean), Math.abs);
    return sizes.sort()[Math.floor(0.97 * sizes.length)] ?? 0;
  };
  const top = Math.max(high(rows), high(reference)) || 1;
  const power = 10 ** Math.floor(Math.log10(top));
  const limit = power * [1, 1.5, 2, 3, 4, 5, 7, 10].find((factor) => factor * power >= 0.999 * top);
  const estimated = name === "teacher_kl" && rows.some((row) => row.per_token?.estimated);
  return { ...COLOURINGS[name], names, name, limit, ...(estimated && { signed: true, unit: " nats, estimated" }) };
}

function painted(node, value, palette) {
  if (isNumber(value) && value) {
    node.classList.add(palette.hues[Number(value > 0)]);
    // Steep at first, as most tokens have small values.
    node.style.setProperty("--level", (Math.min(1, Math.abs(value) / palette.limit) ** 0.7).toFixed(2));
  }
  return node;
}

function drawLegend(palette) {
  const choices = palette.names.map((name) => [name, COLOURINGS[name].label]);
  offer($("colour"), [...choices, ["none", "nothing"]], palette.name);
  $("colouring").hidden = !choices.length;
  if (palette.name === "none") return $("legend").replaceChildren();
  const low = palette.signed ? -palette.limit : 0;
  const ramp = Array.from({ length: 15 }, (_, n) => painted(el("i"), low + ((palette.limit - low) * n) / 14, palette));
  $("legend").replaceChildren(
    palette.ends[0], el("b", {}, figures(low)), el("span.ramp", {}, ramp),
    el("b", {}, `≥ ${figures(palette.limit)}${palette.unit ?? ""}`), palette.ends[1],
  );
}

/** A saved token's place in the whole completion, of which the middle may be missing. */
function placeOf(tokens, n) {
  const [start, stop] = tokens.left_out ?? [0, 0];
  return n < start ? n : n + stop - start;
}

/** The text between the saved tokens, in two: up to the end of the thinking, and after it. */
function middleOf({ middle = "", thinking, left_out }) {
  const closed = middle.lastIndexOf("</think>");
  const end = closed >= 0 ? closed + "</think>".length : thinking > left_out?.[0] ? middle.length : 0;
  return [middle.slice(0, end), middle.slice(end)];
}

/** The saved tokens from `start` up to `stop`. Tab reaches them, and the arrow keys walk them. */
function tokenRun(row, start, stop, palette) {
  const tokens = row.per_token;
  const values = palette.limit && valuesOf(row, palette.name);
  const block = el("div.text", { tokens }, !start && tokens.opening && el("span.faint", {}, tokens.opening));
  const [cut, [thought, said]] = [tokens.left_out?.[0], middleOf(tokens)];
  const gap = () => el("span.gap", {}, `${counted(tokens.left_out[1] - cut, "token")} left out`);
  if (cut === 0 && !start) block.append(gap()); // a turn that begins among those left out
  if (start === cut && said) block.append(el("span.middle", {}, said));
  for (let n = start; n < stop; n++) {
    const text = asText(tokens.text[n]);
    const token = el("span.token", { textContent: text, number: n, tabIndex: n === start ? 0 : -1 });
    if (/^\r?\n/.test(text)) token.classList.add("newline");
    if (tokens.logprob?.[n] === null) token.classList.add("untrained");
    block.append(painted(token, values?.[n], palette));
    if (n + 1 !== cut) continue;
    if (tokens.middle) block.append(el("span.middle", {}, stop === cut ? thought : tokens.middle));
    else block.append(gap());
  }
  return block;
}

const spelled = (text) => el("code", {}, asText(text).replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥"));
const percent = (share) => (share < 1e-4 ? "< 0.01%" : `${figures(100 * share)}%`);

function showTip(token) {
  const [tokens, n] = [token.parentNode.tokens, token.number];
  const likely = (logprob) => `${figures(logprob)} (${percent(Math.exp(logprob))})`;
  const facts = [
    [tokens.estimated ? "KL, estimated" : "KL to the teacher", tokens.teacher_kl, figures],
    ["Advantage", tokens.advantage, figures],
    ["Policy's log-prob", tokens.logprob, likely],
    ["Teacher's log-prob", tokens.teacher_logprob, likely],
  ].filter(([, values]) => isNumber(values?.[n]));
  const choices = (tokens.teacher_tokens?.[n] ?? []).map((text, k) => {
    const share = tokens.teacher_probs[n][k];
    const bar = el("td.share", {}, el("i", { style: `width: ${100 * share}%` }));
    return el("tr", {}, el("td", {}, spelled(text)), bar, el("td", {}, percent(share)));
  });
  placeTip(
    token,
    tokens.text[n] ? spelled(tokens.text[n]) : "Part of a character",
    el("span.faint", {}, ` token ${whole(placeOf(tokens, n) + 1)}${facts.length ? "" : ", not trained on"}`),
    el("table", {}, facts.map(([name, values, shown]) => el("tr", {}, el("th", {}, name), el("td", {}, shown(values[n]))))),
    ...(choices.length ? [el("h4", {}, "The teacher would have said"), el("table", {}, choices)] : []),
  );
  token.setAttribute("aria-describedby", "tip");
}

const pointAt = (node) => (node?.matches(".token") ? showTip(node) : hideTip());

$("samples").onmousemove = (event) => pointAt(event.target);
$("samples").onpointerleave = (event) => event.pointerType === "touch" || hideTip();
$("samples").addEventListener("focusin", (event) => pointAt(event.target));
// A tap on a chart shows its numbers before it takes the focus.
$("samples").addEventListener("focusout", (event) => $("tip").node === event.target && hideTip());
addEventListener("scroll", () => {
  const token = document.querySelector(".token:focus-visible");
  if (token) showTip(token); // it may only now have come into view
}, true);
$("samples").onkeydown = (event) => {
  const token = event.target;
  if (!token.matches(".token") || event.altKey || event.metaKey) return;
  if (event.key === "Escape") return hideTip();
  const all = [...token.parentNode.querySelectorAll(".token")];
  const here = all.indexOf(token);
  const next = all[{ ArrowLeft: here - 1, ArrowRight: here + 1, Home: 0, End: all.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  [token.tabIndex, next.tabIndex] = [-1, 0];
  next.focus();
};
