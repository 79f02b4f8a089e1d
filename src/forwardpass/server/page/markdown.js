// Markdown's blocks, as far as models write them. HTML is not among them: it stays text.
// Each reader looks at `lines[start]` and, if its block starts there, returns {end, build}.

import { copyButton, el } from "./dom.js";
import { highlight } from "./highlight.js";
import { inline } from "./inline.js";

const MAX_DEPTH = 12; // quotes and lists nested deeper than this stay text
const FENCE = /^( *)(`{3,}|~{3,}) *([^`\s]*)(?: [^`]*)?$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER_CELL = /^:?-+:?$/;

const sources = new WeakMap(); // element -> the text that it was built from

/** Shows `text` in `container`. Unchanged blocks stay, so a selection outlives streaming. */
export function renderMarkdown(container, text) {
  const found = blocks(text.split(/\r?\n/), 0);
  found.forEach(({ source, build }, index) => {
    const old = container.children[index];
    if (old && sources.get(old) === source) return;
    const element = build();
    sources.set(element, source);
    if (old) old.replaceWith(element);
    else container.append(element);
  });
  while (container.children.length > found.length) container.lastChild.remove();
}

function blocks(lines, depth) {
  const found = [];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start += 1;
      continue;
    }
    const { end, build } = special(lines, start, depth) ?? paragraph(lines, start, depth);
    found.push({ source: lines.slice(start, end).join("\n"), build });
    start = end;
  }
  return found;
}

function special(lines, start, depth) {
  if (depth >= MAX_DEPTH) return undefined;
  for (const reader of [code, heading, rule, quote, list, table]) {
    const block = reader(lines, start, depth);
    if (block) return block;
  }
}

function paragraph(lines, start, depth) {
  const end = scan(lines, start + 1, (line, index) => !isBlank(line) && !special(lines, index, depth));
  return { end, build: () => el("p", {}, inline(lines.slice(start, end).join("\n"))) };
}

function code(lines, start) {
  const [, indent, fence, language] = lines[start].match(FENCE) ?? [];
  if (!fence) return undefined;
  const closing = new RegExp(`^ *${fence}+ *$`);
  const close = scan(lines, start + 1, (line) => !closing.test(line)); // or the end, while it streams
  const build = () => {
    const text = lines.slice(start + 1, close).map((line) => dedent(line, indent.length)).join("\n");
    return el("figure", { className: "code" },
      el("figcaption", {}, el("span", {}, language), copyButton(() => text)),
      el("pre", {}, el("code", {}, highlight(text, language))));
  };
  return { end: close + 1, build };
}

function heading(lines, start) {
  const [, marks, text] = lines[start].match(HEADING) ?? [];
  return marks && { end: start + 1, build: () => el(`h${marks.length}`, {}, inline(text)) };
}

function rule(lines, start) {
  return RULE.test(lines[start]) && { end: start + 1, build: () => el("hr") };
}

function quote(lines, start, depth) {
  const end = scan(lines, start, (line) => QUOTE.test(line));
  const inner = () => lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start && { end, build: () => nested("blockquote", inner(), depth) };
}

function list(lines, start, depth) {
  const [marker, indent, number] = lines[start].match(ITEM) ?? [];
  if (!marker) return undefined;
  const items = [];
  let end = start;
  while (end < lines.length) {
    const [marker, , itemNumber] = lines[end].match(ITEM) ?? [];
    if (!marker || !itemNumber !== !number) break;
    const next = scan(lines, end + 1, (line) => isBlank(line) || indentOf(line) >= indent.length + 2);
    const rest = lines.slice(end + 1, next).map((line) => dedent(line, marker.length));
    items.push([lines[end].slice(marker.length), ...rest]);
    end = next;
  }
  const build = () => {
    const element = number ? el("ol", { start: Number(number) }) : el("ul");
    for (const item of items) element.append(nested("li", item, depth));
    return element;
  };
  return { end, build };
}

function table(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return undefined;
  const divider = cells(lines[start + 1]);
  if (!divider.every((cell) => DIVIDER_CELL.test(cell))) return undefined;
  const end = scan(lines, start + 2, (line) => line.includes("|"));
  const aligns = divider.map((cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "center" : "right"));
  const row = (tag, line) =>
    el("tr", {}, ...cells(line).map((cell, column) => el(tag, { className: aligns[column] ?? "" }, inline(cell))));
  const build = () => el("table", {},
    el("thead", {}, row("th", lines[start])),
    el("tbody", {}, ...lines.slice(start + 2, end).map((line) => row("td", line))));
  return { end, build };
}

function cells(line) {
  return line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function nested(tag, lines, depth) {
  return el(tag, {}, ...blocks(lines, depth + 1).map((block) => block.build()));
}

/** The index of the first line from `start` on that fails `test`. */
function scan(lines, start, test) {
  let index = start;
  while (index < lines.length && test(lines[index], index)) index += 1;
  return index;
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));
