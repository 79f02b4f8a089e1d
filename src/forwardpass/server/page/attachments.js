// Pictures and text files: from the user's disk, onto the page, and into a message.

import { el } from "./dom.js";
import { newId } from "./history/store.js";

const MAX_PICTURE_BYTES = 20e6;
const MAX_TEXT_BYTES = 2e6; // about half a million tokens
export const MAX_FILES = 32; // in one message

/** `{id, name, url}` for a picture, and `{id, name, text}` for any other file that is text. */
export async function readAttachment(file) {
  const { name, size, type } = file;
  const isPicture = type.startsWith("image/") && type !== "image/svg+xml";
  const limit = isPicture ? MAX_PICTURE_BYTES : MAX_TEXT_BYTES;
  const unreadable = () => Promise.reject(new Error(`${name} can't be read. If it is a folder, attach its files.`));
  const start = new Uint8Array(await file.slice(0, 4096).arrayBuffer().catch(unreadable));
  if (!isPicture && isBinary(start)) throw new Error(`${name} is neither a picture nor plain text. Paste its text, or attach a screenshot.`);
  if (size > limit) throw new Error(`${name} is over ${limit / 1e6} MB. Attach a smaller ${isPicture ? "picture" : "part of it"}.`);
  if (!size) throw new Error(`${name} is empty.`);
  if (isPicture) return { id: newId(), name, url: await dataUrl(file).catch(unreadable) };
  const text = decode(await file.arrayBuffer().catch(unreadable), name);
  return { id: newId(), name, text: text.replace(/\r\n?/g, "\n") };
}

/** The text of the file `name`: UTF-8, or UTF-16 with a byte-order mark. Throws for any other encoding. */
export function decode(buffer, name) {
  const bytes = new Uint8Array(buffer);
  try {
    return new TextDecoder(encodingOf(bytes), { fatal: true }).decode(bytes);
  } catch {
    throw new Error(`${name} is not in UTF-8. Save it as UTF-8, and try again.`);
  }
}

function encodingOf(start) {
  if (start[0] === 0xff && start[1] === 0xfe) return "utf-16le";
  if (start[0] === 0xfe && start[1] === 0xff) return "utf-16be";
  return "utf-8";
}

function isBinary(start) {
  return encodingOf(start) === "utf-8" && (start.includes(0) || String.fromCharCode(...start.subarray(0, 4)) === "%PDF");
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

/** A message's `content` for the API: its pictures, then its files under their names, then its words. */
export function asParts(words, files) {
  const text = [...files.filter((file) => !file.url).map(fenced), words].filter(Boolean).join("\n\n");
  const pictures = files.filter((file) => file.url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return pictures.length ? [...pictures, ...(text ? [{ type: "text", text }] : [])] : text;
}

function fenced({ name, text }) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

export function attachmentView({ name, url, text }) {
  if (url) return el("img", { className: "attachment", src: url, alt: name, title: name });
  const view = el("details", { className: "attachment" }, el("summary", {}, name));
  view.ontoggle = () => view.children.length > 1 || view.append(el("pre", {}, text));
  return view;
}
