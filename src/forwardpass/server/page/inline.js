// Markdown within a line: code, emphasis and links. What is not closed yet stays as it was typed.

import { el, replaceWithNodes } from "./dom.js";

// Spans have a longest length, which keeps the search linear in text full of lone markers.
const SPANS = new RegExp(
  [
    /\\(?<escaped>[\\`*_~#|>!.+-])/,
    /(?<!`)(?<ticks>`{1,8})(?<code>[^`].{0,999}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,999})\]\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
    /(?<url>https?:\/\/[^\s<>()]{0,2000}[^\s<>().,;:!?'"*])/,
    /\*\*\*(?<both>[^\s*].{0,999}?)(?<!\s)\*\*\*/,
    /(?<!\w)(?<pair>\*\*|__)(?<strong>\S.{0,999}?)(?<!\s)\k<pair>(?![*\w])/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<![\s*])\k<mark>(?![*\w])/,
    /~~(?<del>[^\s~].{0,999}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "gs",
);

export function inline(text) {
  return replaceWithNodes(text, SPANS, span);
}

function span({ 0: source, groups }) {
  const { escaped, code, label, target, url, both, strong, em, del } = groups;
  if (escaped) return escaped;
  if (code) return el("code", {}, code);
  if (url) return link(url, url);
  // An image is shown as a link too: loading it would let a model send the chat to any address.
  if (target) return /^(https?:\/\/|mailto:)/i.test(target) ? link(target, inline(label || target)) : source;
  if (both) return el("strong", {}, el("em", {}, inline(both)));
  if (strong) return el("strong", {}, inline(strong));
  if (em) return el("em", {}, inline(em));
  return el("del", {}, inline(del));
}

function link(href, content) {
  return el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
}
