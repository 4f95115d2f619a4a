"use strict";
// Everything from the thread is set as text, never as markup.

const prompts = JSON.parse(document.getElementById("data").textContent);
const figures = document.querySelectorAll("template");
const $ = (id) => document.getElementById(id);
const TONES = { completed: "good", failed: "bad" };
const SMALLEST_SCALE = 0.62; // Any smaller and the labels cannot be read.
const CHUNK = 100;

let shown; // The prompt on the page.
let at = 0; // The step.
let rows = []; // Each step's line in the timeline.
let marked = new Map(); // For each id on the path: its element, and the step that first took it.

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child);
}

// The browser skips the layout of a chunk that is out of sight, which keeps long runs quick.
function chunks(children) {
  if (children.length <= CHUNK) return children;
  const found = [];
  for (let from = 0; from < children.length; from += CHUNK) {
    found.push(make("div", "chunk", ...children.slice(from, from + CHUNK)));
  }
  return found;
}

const tone = (status) => TONES[status] ?? "pause";
const part = ([heading, text]) => make("div", "part", make("h4", "", heading), make("pre", "", text));

function showPrompt(index) {
  shown = prompts[index];
  [...$("prompts").children].forEach((tab, n) => tab.setAttribute("aria-current", n === index));
  $("target").textContent = shown.target;
  showEnding();
  showSpend();
  fill($("entries"), chunks(shown.conversation.map(entry)));
  if (shown.status === "interrupted") {
    $("entries").append(make("p", "muted", "This is written at a pause or an ending. The timeline has the rest."));
  } else if (!shown.conversation.length) {
    $("entries").append(make("p", "muted", "No message is on record."));
  }
  rows = shown.steps.map(row);
  fill($("steps"), chunks(rows));
  $("slider").max = rows.length - 1;
  $("phases").checked = shown.phases;
  $("phases").parentElement.hidden = shown.views.length < 2;
  at = rows.length - 1;
  showFigure();
}

function showEnding() {
  const { headline, parts, lost, handled } = shown.ending;
  const others = (id, title, errors) => {
    const group = make("details", id, make("summary", "", `${title} (${errors.length})`));
    for (const error of errors) group.append(part(error));
    group.open = id === "lost";
    return errors.length ? [group] : [];
  };
  $("ending").className = tone(shown.status);
  fill($("ending"), [
    make("div", "headline", make("span", "badge", shown.status), make("h3", "", headline)),
    ...parts.map(part),
    ...others("lost", "Causes that lost", lost),
    ...others("handled", "Errors that were handled", handled),
  ]);
}

function meter({ label, used, limit, share }) {
  const gauge = make("span", share === null ? "gauge open" : "gauge", make("i", share >= 0.9 ? "full" : ""));
  gauge.firstChild.style.width = `${100 * Math.min(share ?? 0, 1)}%`;
  return make("div", "meter", make("span", "", label), make("b", "", used), gauge, make("span", "muted", limit));
}

function showSpend() {
  fill($("meters"), shown.meters.map(meter));
  $("inner").hidden = !shown.inner.length;
  fill($("inner").lastElementChild, shown.inner.map(meter));
  $("spenders").hidden = !shown.spenders.length;
  const line = (cells) => make("tr", "", ...cells.map((cell) => make("td", "", cell)));
  fill($("spenders").querySelector("tbody"), shown.spenders.map(line));
}

function entry({ kind, who, text, whole, nested }) {
  const body = make("div", "", make("pre", "", text));
  if (whole) body.append(make("details", "", make("summary", "", "All that it returned"), make("pre", "", whole)));
  if (nested) {
    const run = make("details", "", make("summary", "", `The nested run (${nested.length})`));
    for (const each of nested) run.append(entry(each));
    body.append(run);
  }
  return make("div", `entry ${kind}`, make("b", "", who), body);
}

function row(step, index) {
  const line = make("li", step.kind, make("b", "", step.title), make("span", "brief", step.brief), make("time", "", step.at));
  line.id = `step-${index}`;
  line.role = "option";
  line.onclick = () => showStep(index);
  return line;
}

const view = () => ($("phases").checked ? shown.views.length - 1 : 0);

function showFigure() {
  $("figure").replaceChildren(figures[shown.views[view()]].content.cloneNode(true));
  const elements = new Map([...$("figure").querySelectorAll("[data-id]")].map((each) => [each.dataset.id, each]));
  marked = new Map();
  shown.steps.forEach((step, index) => {
    for (const id of step.marks[view()].flat()) {
      if (marked.has(id)) continue;
      marked.set(id, { element: elements.get(id), first: index });
      elements.get(id).classList.add("link");
      elements.get(id).onclick = () => showStep(nextVisit(id));
    }
  });
  fitFigure();
  showStep(at);
}

function nextVisit(id) {
  const visits = (step) => step.marks[view()].some((ids) => ids.includes(id));
  const later = shown.steps.findIndex((step, index) => index > at && visits(step));
  return later < 0 ? marked.get(id).first : later;
}

function fitFigure() {
  const frame = $("figure");
  const svg = frame.querySelector("svg");
  const { width, height } = svg.viewBox.baseVal;
  const across = (frame.clientWidth - 24) / width;
  const whole = Math.min(1.1, across, (frame.clientHeight - 24) / height);
  // What is too tall to read whole is fitted to the width, and scrolls.
  const fits = whole >= SMALLEST_SCALE ? whole : Math.max(Math.min(across, 0.9), SMALLEST_SCALE);
  const scale = $("fit").checked ? fits : 1;
  svg.setAttribute("width", width * scale);
  svg.setAttribute("height", height * scale);
}

function showStep(index) {
  rows[at].removeAttribute("aria-selected");
  at = Math.max(0, Math.min(index, rows.length - 1));
  const step = shown.steps[at];
  rows[at].setAttribute("aria-selected", true);
  $("steps").setAttribute("aria-activedescendant", rows[at].id);
  $("slider").value = at;
  $("count").textContent = `${at + 1} / ${rows.length}`;

  const [taken, now, stopped] = step.marks[view()].map((ids) => new Set(ids));
  for (const [id, { element, first }] of marked) {
    element.classList.toggle("taken", first <= at);
    element.classList.toggle("now", element.classList.contains("arrow") ? taken.has(id) : now.has(id));
    element.classList.toggle("stopped", stopped.has(id));
  }
  const move = ([machine, source, event, to]) =>
    make("div", "move", make("span", "muted", `${machine}: `), source, make("em", "", ` ${event} `), "\u2192 ", to);
  fill($("detail"), [
    make("h3", "", step.title),
    make("p", "muted", [step.where, `at ${step.at}`, `so far ${step.spent}`].filter(Boolean).join(" \u00b7 ")),
    ...step.parts.map(part),
    ...(step.moves.length ? [make("h4", "", "Transitions")] : []),
    ...step.moves.map(move),
  ]);
  reveal($("steps"), rows[at]);
  reveal($("figure"), $("figure").querySelector(".box:is(.now, .stopped):not(.cluster)"));
}

// scrollIntoView would move the page too.
function reveal(frame, element) {
  if (!element) return;
  const outer = frame.getBoundingClientRect();
  const inner = element.getBoundingClientRect();
  const shift = (near, far) => Math.min(0, inner[near] - outer[near] - 30) || Math.max(0, inner[far] - outer[far] + 30);
  frame.scrollBy(shift("left", "right"), shift("top", "bottom"));
}

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target === $("slider")) return;
  const anywhere = { ArrowLeft: at - 1, ArrowRight: at + 1, k: at - 1, j: at + 1, Home: 0, End: Infinity };
  const inList = { ArrowUp: at - 1, ArrowDown: at + 1, PageUp: at - 10, PageDown: at + 10 };
  const to = anywhere[event.key] ?? (event.target === $("steps") ? inList[event.key] : undefined);
  if (to === undefined) return;
  event.preventDefault();
  showStep(to);
});
$("back").onclick = () => showStep(at - 1);
$("forward").onclick = () => showStep(at + 1);
$("slider").oninput = () => showStep($("slider").valueAsNumber);
$("phases").onchange = showFigure;
$("fit").onchange = window.onresize = fitFigure;

$("prompts").hidden = prompts.length < 2;
fill($("prompts"), prompts.map((prompt, index) => {
  const tab = make("button", tone(prompt.status), make("b", "", index + 1), make("span", "brief", prompt.brief));
  tab.title = prompt.status;
  tab.onclick = () => showPrompt(index);
  return tab;
}));
showPrompt(prompts.length - 1);
reveal($("prompts"), $("prompts").lastChild);
