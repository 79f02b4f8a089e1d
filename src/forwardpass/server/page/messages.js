// How a question and an answer look.

import { copyButton, el } from "./dom.js";
import { colouredTokens } from "./inside.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { length: "cut off at the token limit", stopped: "stopped" };

export function questionView(question) {
  return { element: el("article", { className: "message user" }, question.content) };
}

/** Call `update` whenever `answer` has changed. `look(index)` opens the pass that gave a token. */
export function answerView(answer, regenerate, look) {
  const summary = el("summary");
  const thoughts = el("div", { className: "markdown" });
  const reasoning = el("details", { className: "reasoning" }, summary, thoughts);
  const content = el("div", { className: "markdown content" });
  const error = el("p", { className: "error", role: "alert" });
  const stats = el("span", { className: "stats" });
  const tokens = colouredTokens(answer, look);
  const toggle = el("button", { type: "button", className: "quiet look" });
  toggle.onclick = () => {
    answer.coloured = !answer.coloured;
    update();
  };
  const footer = el("footer", {}, stats, toggle, copyButton(() => answer.content),
    el("button", { type: "button", className: "quiet regenerate", onclick: regenerate }, "Regenerate"));
  const element = el("article", { className: "message assistant" }, reasoning, content, tokens.element, error, footer);

  function update() {
    element.ariaBusy = String(!answer.end);
    reasoning.hidden = !answer.reasoning || answer.coloured;
    content.hidden = answer.coloured;
    toggle.hidden = !answer.tokens.length;
    toggle.textContent = answer.coloured ? "Show as text" : "Look inside";
    tokens.update();
    summary.textContent = answer.end || answer.content ? "Reasoning" : "Reasoning…";
    renderMarkdown(thoughts, answer.reasoning);
    renderMarkdown(content, answer.content);
    error.hidden = !answer.error;
    error.textContent = answer.error;
    stats.textContent = describe(answer);
  }
  update();
  return { element, update };
}

function describe({ tokens, tokensPerSecond, usage, end }) {
  if (!end && !tokens.length) return "Reading the prompt";
  const reasoning = usage?.completion_tokens_details.reasoning_tokens;
  const cached = usage?.prompt_tokens_details.cached_tokens;
  return [
    tokens.length && count(tokens.length, "token") + (reasoning ? ` (${reasoning} of reasoning)` : ""),
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
    cached && `${count(cached, "prompt token")} from the cache`,
    ENDINGS[end],
  ].filter(Boolean).join(" · ");
}

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}
