// The chat: a list of turns, the composer that adds to it, and the answer in progress.

import { newAnswer, streamAnswer } from "./answer.js";
import { request } from "./api.js";
import { el } from "./dom.js";
import { closePass, openPass } from "./inside.js";
import { answerView, questionView } from "./messages.js";
import { setUpHeader, setUpSettings } from "./settings.js";

const $ = (selector) => document.querySelector(selector);

const turns = JSON.parse(sessionStorage.getItem("turns")) ?? []; // questions and answers, in turn
let running = null; // the AbortController of the answer in progress

setUpHeader();
$("#composer").onsubmit = (event) => event.preventDefault(); // until there is a model to ask
const models = await loadModels();
const readSettings = setUpSettings(models[0].default_sampling);
setUpComposer();
turns.forEach(show);
showContext();
scrollToEnd();

async function loadModels() {
  try {
    const { data } = await (await request("v1/models")).json();
    $("#model").append(...data.map(({ id }) => el("option", {}, id)));
    $("#model").disabled = data.length === 1;
    return data;
  } catch (error) {
    Object.assign($("#notice"), { hidden: false, textContent: `${error.message} Reload to try again.` });
    throw error;
  }
}

function setUpComposer() {
  const prompt = $("#prompt");
  prompt.oninput = () => {
    prompt.style.height = "auto";
    prompt.style.height = `${prompt.scrollHeight}px`;
  };
  prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $("#composer").requestSubmit();
  };
  $("#composer").onsubmit = (event) => {
    event.preventDefault();
    if (running || !prompt.value.trim()) return;
    ask(prompt.value);
    prompt.value = "";
    prompt.oninput();
  };
  for (const example of $("#examples").children) example.onclick = () => ask(example.textContent);
  $("#stop").onclick = () => running?.abort();
  document.onkeydown = (event) => {
    if (event.key === "Escape") running?.abort();
  };
  $("#new-chat").onclick = () => {
    running?.abort();
    keepTurns(0);
    prompt.focus();
  };
}

function ask(content) {
  // A question that was refused, as too long perhaps, would get every later one refused too.
  if (turns.at(-1)?.error && !turns.at(-1).content) keepTurns(turns.length - 2);
  add({ role: "user", content });
  answer();
}

function regenerate() {
  keepTurns(turns.length - 1);
  answer();
}

/** Answers again from the token at `index` on, with `picked` in its place. Later turns go. */
function branch(turn, index, picked) {
  const place = turns.indexOf(turn);
  if (running) return;
  if (place < turns.length - 1 && !confirm("Continue from here, and drop the later messages?")) return;
  keepTurns(place);
  answer({ ...newAnswer(turn.settings), tokens: turn.tokens.slice(0, index), coloured: true }, picked);
}

function freshAnswer() {
  return newAnswer({ model: $("#model").value, ...readSettings() });
}

async function answer(turn = freshAnswer(), picked = undefined) {
  const { system } = turn.settings;
  const messages = turns.map(({ role, content }) => ({ role, content }));
  if (system) messages.unshift({ role: "system", content: system });
  const view = add(turn);
  const redraw = () => {
    const following = distanceToEnd() < 48; // a reader who scrolled up is left there
    view.update();
    showContext();
    if (following) scrollToEnd();
  };
  setRunning(new AbortController());
  await streamAnswer(turn, messages, picked, running.signal, oncePerFrame(redraw));
  setRunning(null);
  redraw();
  save();
}

function add(turn) {
  turns.push(turn);
  const view = show(turn);
  scrollToEnd();
  return view;
}

function show(turn) {
  const look = (index) => openPass(turn, index, (...choice) => branch(turn, ...choice));
  const view = turn.role === "user" ? questionView(turn) : answerView(turn, regenerate, look);
  $("#log").append(view.element);
  return view;
}

function keepTurns(count) {
  turns.length = count;
  closePass();
  while ($("#log").children.length > count) $("#log").lastChild.remove();
  showContext();
  if (!count) save();
}

function save() {
  try {
    sessionStorage.setItem("turns", JSON.stringify(turns));
  } catch {
    sessionStorage.removeItem("turns"); // too long for the browser: a reload starts afresh
  }
}

function setRunning(controller) {
  running = controller;
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
}

function showContext() {
  const last = turns.findLast((turn) => turn.promptIds?.length);
  const used = last ? last.promptIds.length + last.tokens.length : 0;
  const size = models[0].max_model_len;
  $("#context progress").value = used / size;
  $("#context span").textContent = `${used.toLocaleString("en")} / ${size.toLocaleString("en")} tokens`;
}

function distanceToEnd() {
  const { scrollHeight, scrollTop, clientHeight } = $("#scroller");
  return scrollHeight - scrollTop - clientHeight;
}

function scrollToEnd() {
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
}

function oncePerFrame(draw) {
  let frame;
  return () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  };
}
