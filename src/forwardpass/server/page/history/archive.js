// Conversations as a JSON file, to keep or to take to another browser.

import { newAnswer } from "../answer.js";
import { decode } from "../attachments.js";
import { Conversation } from "./conversation.js";
import { flush } from "./store.js";

const FORMAT = "forwardpass.chats";
const VERSION = 1;
const MAX_BYTES = 500e6; // a browser's strings end near here

export async function exportChats(ids) {
  const conversations = [];
  for (const id of ids) {
    const { about: { title, updated, leaf }, messages, drafts, files } = await Conversation.open(id);
    conversations.push({ id, title, updated, leaf, messages: [...messages.values()], drafts: [...drafts.values()], files: [...files.values()] });
  }
  return new Blob([JSON.stringify({ format: FORMAT, version: VERSION, conversations })], { type: "application/json" });
}

/** Adds what is not here yet, and changes nothing that is. Resolves to the conversations' ids. */
export async function importChats(file) {
  const refuse = (problem) => new Error(`${file.name} ${problem}`);
  if (file.size > MAX_BYTES) throw refuse("is over 500 MB. Export its chats one by one.");
  if (!file.size) throw refuse("is empty.");
  const json = decode(await file.arrayBuffer(), file.name);
  if (json.slice(0, 2).includes("\0")) throw refuse("is not in UTF-8. Save it as UTF-8, and try again.");
  let archive, conversations;
  try {
    archive = JSON.parse(json);
  } catch (error) {
    throw refuse(`is not a whole file of chats (${error.message}). Choose one that Export wrote.`);
  }
  if (archive?.format !== FORMAT) throw refuse("is not a file of this page's chats. Choose one that Export wrote.");
  if (archive.version > VERSION) throw refuse(`has version ${archive.version} of the format. Upgrade forwardpass.`);
  try {
    is(`version ${VERSION}`, (version) => version === VERSION)(archive.version);
    conversations = list(checked)(archive.conversations);
  } catch (error) {
    throw refuse(`is damaged (${error.message}), so nothing was imported. Export it again.`);
  }
  for (const conversation of conversations) await merge(conversation);
  if (!(await flush())) throw refuse("does not fit in this browser's storage. Delete some chats, and import it again.");
  return conversations.map(({ id }) => id);
}

/** The conversation that release 0.1 kept for the life of a tab, if this tab has one. */
export function adoptTabsTurns() {
  const turns = JSON.parse(sessionStorage.getItem("turns")) ?? [];
  sessionStorage.removeItem("turns");
  if (!turns.length) return null;
  const chat = new Conversation();
  for (const { role, content, reasoning, settings } of turns) {
    const own = role === "user" ? {} : { ...newAnswer(settings), reasoning, end: "stop" };
    chat.add({ ...own, role, content, parent: chat.leaf });
  }
  return chat;
}

async function merge({ id, title, updated, leaf, ...records }) {
  const chat = await Conversation.open(id);
  const isNew = !chat.about.updated;
  if (isNew) chat.leaf = leaf;
  for (const kind of ["file", "message", "draft"]) {
    for (const record of records[`${kind}s`]) if (!chat[`${kind}s`].has(record.id)) chat.save(kind, record);
  }
  if (isNew && chat.about.updated) chat.describe({ title, updated, leaf });
}

// Each reader gives its value with only the fields that the page knows, or throws.
const is = (name, test) => (value) => {
  if (test(value)) return value;
  throw new Error(`${JSON.stringify(value)?.slice(0, 40) ?? "nothing"} stands in place of ${name}`);
};
const text = is("a text", (value) => typeof value === "string");
const number = is("a number", Number.isFinite);
const name = is("an id", (value) => typeof value === "string" && /^[\w-]{1,64}$/.test(value));
const plain = is("a setting", (value) => typeof value !== "object");
const maybe = (read, otherwise) => (value) => (value === undefined || value === null ? otherwise : read(value));
const list = (read) => (value) => is("a list", Array.isArray)(value).map((item) => read(item));
const anObject = is("an object", (value) => value?.constructor === Object);
const object = (readers) => (value) =>
  Object.fromEntries(Object.entries(readers).map(([field, read]) => [field, read(anObject(value)[field])]));

const written = { id: name, content: text, files: list(name) };
const question = { ...written, parent: maybe(name, null), role: is("a role", (role) => role === "user") };
const answer = {
  ...question,
  role: text,
  model: text,
  given: text,
  reasoning: text,
  settings: (value) => Object.fromEntries(Object.entries(anObject(value)).map(([field, own]) => [field, plain(own)])),
  promptIds: list(number),
  tokens: list(object({ id: number, text, logprob: number, picked: maybe(Boolean) })),
  reasoningTokens: number,
  cachedTokens: number,
  tokensPerSecond: maybe(number, null),
  end: maybe(text, "unfinished"),
  error: maybe(text, null),
};
const picture = is("a picture's data", (url) => typeof url === "string" && url.startsWith("data:image/"));

function checked(value) {
  const conversation = object({
    id: name,
    title: maybe(text),
    updated: is("a time", (time) => Number.isFinite(time) && Math.abs(time) < 1e15),
    leaf: maybe(name, null),
    messages: list((message) => object(message?.role === "assistant" ? answer : question)(message)),
    drafts: list(object({ ...written, replaces: maybe(name) })),
    files: list((file) => object({ id: name, name: text, ...(file?.url ? { url: picture } : { text }) })(file)),
  })(value);
  // With each message after its parent, no path can run in a circle.
  if (conversation.messages.some(({ id, parent }) => parent !== null && parent >= id)) {
    throw new Error("a message is older than the one that it follows");
  }
  return conversation;
}
