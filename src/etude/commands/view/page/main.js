// The header, the warnings and the settings; starting up, and keeping up with a run.

const POLL = 1000; // milliseconds

function drawRuns() {
  const about = report.runs.map(({ name, settings, steps, finished }) => {
    const of = finished || !settings.steps ? "" : ` of ${whole(Number(settings.steps))}`;
    const progress = finished ? counted(steps.at(-1) ?? 0, "step") : `step ${whole(steps.at(-1) ?? 0)}${of}`;
    const model = report.runs.length > 1 ? null : settings.model;
    return [name, [settings.method, model, progress].filter(Boolean).join(" · ")];
  });
  fill($("runs"), about.length, () => about.map((_, number) => {
    if (about.length === 1) return el("div", {}, el("b"), el("span.faint"));
    const onclick = () => {
      const others = state.hidden.filter((other) => other !== number);
      chooseCurves({ hidden: state.hidden.includes(number) ? others : [...others, number] });
      drawRuns();
    };
    return el("button", { onclick, title: "Show or hide its curves" }, dot(number), el("b"), el("span.faint"));
  }));
  [...$("runs").children].forEach((chip, number) => {
    [chip.querySelector("b").textContent, chip.lastChild.textContent] = about[number];
    if (about.length > 1) chip.ariaPressed = String(!isHidden(number));
  });
  document.title = `${report.runs.map((run) => run.name).join(", ")} · etude`;
}

function drawWarnings() {
  const all = report.runs.flatMap((run) => run.warnings.map(({ step, text }) => {
    const where = report.runs.length > 1 ? ` in ${run.name}` : "";
    return [`Warning${where} at step ${figures(step)}`, asText(text)];
  }));
  fill($("warnings"), all, () => all.map(([where, text]) => el("li", {}, el("b", {}, where), text)));
}

function drawSettings() {
  const { runs } = report;
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const rows = keys.map((key) => [key, ...runs.map((run) => run.settings[key] ?? "–")]);
  const differing = rows.filter(([key]) => report.differing.includes(key));
  const table = (some) => el("table", {},
    runs.length > 1 && el("thead", {}, el("tr", {}, el("th"), runs.map((run, n) => el("th", {}, dot(n), run.name)))),
    el("tbody", {}, some.map(([key, ...values]) => el("tr", {}, el("th", {}, key), values.map((v) => el("td", {}, v))))),
  );
  $("differences").hidden = runs.length < 2;
  $("differences").firstChild.textContent = `Settings that differ (${differing.length})`;
  fill($("differences").lastChild, differing, () => [differing.length ? table(differing) : el("p.note", {}, "None.")]);
  fill($("settings").lastChild, rows, () => [table(rows)]);
}

async function readRuns() {
  Object.assign(report, await load("overview"));
  drawRuns();
  drawWarnings();
  drawSettings();
}

const moment = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/** What to say of a run that is not going on, or else nothing. */
function stoppage(run) {
  if (!live) return null;
  const since = moment.format(1000 * run.written);
  // A run is given time for a few of its slowest steps.
  const [step, validation] = ["step_time", "time/eval"].map((name) => curve(run, name).y.reduce((a, b) => Math.max(a, b), 0));
  const patience = 60 + 3 * ((step || 600) + validation);
  return Date.now() / 1000 - run.written > patience ? `has probably stopped: it has written nothing since ${since}` : null;
}

function showStatus() {
  const going = report.runs.filter((run) => !run.finished);
  const subject = (run) => (report.runs.length > 1 ? run.name : "The run");
  $("status").textContent = [
    ...going.filter(stoppage).map((run) => `${subject(run)} ${stoppage(run)}.`),
    live && !going.every(stoppage) && "Watching for new steps",
    report.left_out && `This file leaves out the samples of ${counted(report.left_out, "step")}.`,
  ].filter(Boolean).join("\n");
}

async function keepUp() {
  const started = performance.now();
  try {
    // Redrawing would cut short a drag.
    if (!document.hidden && !report.pressed && (await load("version")) !== report.version) {
      await readRuns();
      await updateSamples();
      await drawCurves();
    }
    showStatus();
  } catch (error) {
    $("status").textContent = error.message;
  }
  // The longer an update takes, the rarer: the run needs the processor more.
  setTimeout(keepUp, Math.max(POLL, 5 * (performance.now() - started)));
}

// A served page has another port each time, and only cookies span ports. A file has no cookies.
function chosenTheme(choice) {
  try {
    if (choice && live) document.cookie = `etude-theme=${choice}; max-age=31536000; samesite=strict`;
    else if (choice) localStorage.setItem("etude-theme", choice);
    return live ? document.cookie.match(/etude-theme=(\w+)/)?.[1] : localStorage.getItem("etude-theme");
  } catch {
    return null; // the browser keeps nothing
  }
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  $("theme").textContent = dark ? "Light" : "Dark";
  $("theme").onclick = () => {
    chosenTheme(dark ? "light" : "dark");
    setTheme(!dark);
  };
  if (charts.size) drawCurves();
}

/** Show what the address asks for. */
function drawView(place) {
  drawRuns();
  settle();
  return Promise.all([drawSamples(place), drawCurves()]);
}

async function start() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.onchange = () => setTheme(chosenTheme() ? chosenTheme() === "dark" : system.matches);
  system.onchange();
  recall();
  onhashchange = () => {
    recall();
    if (report.runs.length) drawView(history.state?.place);
  };
  await readRuns();
  await drawView();
  showStatus();
  document.body.dataset.ready = Math.round(performance.now());

  // A touch that turns into scrolling is cancelled, and never comes up.
  for (const name of ["pointerdown", "pointerup", "pointermove", "pointercancel"]) {
    addEventListener(name, (event) => (report.pressed = event.buttons > 0 && name !== "pointercancel"), true);
  }
  if (live) setTimeout(keepUp, POLL);
}

start().catch((error) => ($("status").textContent = error.message));
