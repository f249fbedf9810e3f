// Building blocks. Text from a run only ever becomes text nodes: nothing here parses markup.

const $ = (id) => document.getElementById(id);

/** `name` is a tag with classes, as in "div.bar". Children that are null or false are skipped. */
function el(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  if (classes.length) node.className = classes.join(" ");
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

/** Rebuild a node only if what it shows has changed, so that an open menu or the focus stays. */
function fill(node, shown, children) {
  const key = JSON.stringify(shown);
  if (node.shown !== key) node.replaceChildren(...children());
  node.shown = key;
}

/** `choices` are [value, label] pairs. */
function offer(select, choices, value) {
  fill(select, choices, () => choices.map(([choice, label]) => new Option(label, choice)));
  select.value = value;
}

/** Show the tooltip below a node, or above it if there is no room. */
function placeTip(node, ...children) {
  const tip = $("tip");
  tip.replaceChildren(...children);
  Object.assign(tip, { hidden: false, node });
  moveTip();
}

/** Keep the tooltip beside its node, for as long as that is in view. */
function moveTip() {
  const tip = $("tip");
  if (tip.hidden) return;
  const box = tip.node.getBoundingClientRect();
  if (!tip.node.isConnected || box.bottom < 0 || box.top > innerHeight) return hideTip();
  const below = box.bottom + tip.offsetHeight + 12 < innerHeight;
  tip.style.left = `${Math.max(4, Math.min(box.left, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${below ? box.bottom + 6 : box.top - tip.offsetHeight - 6}px`;
}

const hideTip = () => void ($("tip").hidden = true);
addEventListener("scroll", moveTip, true);
// A finger does not leave what it pointed at: it lands elsewhere.
addEventListener("pointerdown", (event) => event.pointerType === "touch" && hideTip(), true);

const isNumber = Number.isFinite;
const asText = (value) => (value == null || typeof value === "string" ? (value ?? "") : JSON.stringify(value));
const whole = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function figures(value) {
  if (!isNumber(value)) return "–";
  const size = Math.abs(value);
  const text = size >= 1000 ? whole(Math.round(value)) : String(Number(value.toPrecision(3)));
  return (size && size < 1e-4 ? value.toExponential(1) : text).replace("-", "−");
}

function mean(values) {
  const known = values.filter(isNumber);
  return known.length ? known.reduce((sum, value) => sum + value) / known.length : null;
}

/** The earliest of the numbers that are nearest to one. */
const closest = (all, to) => all.reduce((best, each) => (Math.abs(each - to) < Math.abs(best - to) ? each : best));

const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const hue = (number) => `--c${number % 7}`;
const dot = (number) => el("i.dot", { style: `background: var(${hue(number)})` });
