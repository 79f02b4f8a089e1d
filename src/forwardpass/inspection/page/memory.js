// What the model keeps of the tokens so far.

import { el } from "./dom.js";
import { figure, panel, shade } from "./parts.js";

export function memoryPanel({ memory: { pools, page_size, state_bytes, context } }, { position }) {
  const length = position + 1;
  const parts = pools.flatMap(({ window, bytes }) => {
    const kept = Math.min(length, window ?? length);
    const pages = [];
    for (let start = length - kept - ((length - kept) % page_size); start < length; start += page_size) {
      const used = Math.min(page_size, length - start);
      pages.push(shade(el("span", { className: "page", title: `positions ${start} to ${start + used - 1}` }), used / page_size));
    }
    const full = Math.min(context, window ?? context) * bytes;
    return [
      el("p", {}, window ? `Layers that see the last ${figure(window)} tokens keep ` : "Layers that see the whole text keep ",
        el("strong", {}, `${figure(kept)} × ${size(bytes)} = ${size(kept * bytes)}`),
        `. At the full context of ${figure(context)} tokens, it is ${size(full)}.`),
      el("div", { className: "pages" }, ...pages),
    ];
  });
  const state = state_bytes ? el("p", {}, `Recurrent layers keep ${size(state_bytes)}, however long the text.`) : "";
  return panel("memory", "KV memory", [
    "Each token's keys and values are kept, so the next pass computes only one new token and looks the rest up. " +
    `They lie in pages of ${page_size} tokens, drawn here as boxes.`,
  ], ...parts, state);
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(bytes) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["bytes", "kB", "MB", "GB"][power]}`;
}
