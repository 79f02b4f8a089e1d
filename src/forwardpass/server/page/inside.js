// An answer as tokens coloured by probability, and the side panel with the pass behind each.

import { request } from "./api.js";
import { el } from "./dom.js";
import { inspector } from "./inspector.js";
import { percent, shade } from "./parts.js";

const side = document.querySelector("#inside");
side.querySelector("button").onclick = closePass;

const marks = new WeakMap(); // the element of each token

export function colouredTokens(answer, look) {
  const text = el("div", { className: "coloured" });
  const legend = el("p", { className: "legend" }, "Certain", el("span"), "unlikely. Click a token to see how it came about.");
  const element = el("div", {}, text, legend);
  const decoder = new TextDecoder(); // a character may be spread over several tokens

  function add(token, index) {
    const p = Math.exp(token.logprob);
    const letters = decoder.decode(Uint8Array.from(token.bytes), { stream: true }) || "…";
    const mark = el("span", { role: "button", tabIndex: 0, title: percent(p), onclick: () => look(index) },
      letters.replaceAll("\n", "↵\n"));
    mark.classList.toggle("breaks", letters.includes("\n"));
    mark.onkeydown = ({ key }) => key === "Enter" && mark.click();
    marks.set(token, mark);
    text.append(shade(mark, 1 - p));
  }

  function update() {
    element.hidden = !answer.coloured;
    while (answer.coloured && text.children.length < answer.tokens.length) {
      add(answer.tokens[text.children.length], text.children.length);
    }
  }
  return { element, update };
}

/** Shows the pass that gave the answer's token at `index`. `branch(index, id)` puts another there. */
export function openPass(answer, index, branch) {
  const { promptIds, settings: { model, temperature, top_k, top_p, min_p, repetition_penalty } } = answer;
  const ids = answer.tokens.map((token) => token.id);
  const indexAfter = (position) => position + 1 - promptIds.length;
  const { element, open } = inspector({
    has: () => true,
    pick: (position, { id }) => branch(indexAfter(position), id),
    async load(position) {
      select(marks.get(answer.tokens[indexAfter(position)]));
      const sampling = { temperature, top_k, top_p, min_p, repetition_penalty };
      return (await request("trace", { model, prompt: promptIds, answer: ids, position, ...sampling })).json();
    },
  });
  const box = side.querySelector("div");
  box.replaceChildren(element);
  side.hidden = false;
  open(promptIds.length + index - 1);
}

export function closePass() {
  side.hidden = true;
  select();
}

function select(mark) {
  document.querySelector('.coloured [aria-pressed="true"]')?.removeAttribute("aria-pressed");
  if (mark) mark.ariaPressed = "true";
}
