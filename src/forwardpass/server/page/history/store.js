// What the browser keeps, in IndexedDB. Each message, draft and file is a record of its own, so tabs
// add to a conversation and never write over one another.
//
// A record is `{conversation, kind, id, ...}`. The kind "about" has a conversation's title and time.
// A change is `{key: [conversation, kind, id], fields}`. Without fields, it removes the record, or with
// the key `[conversation]` all of them.

const VERSION = 1;
const PAUSE = 300; // milliseconds between writes
const LEFT = `unsaved.${VERSION}.`; // in localStorage: the last changes of a page that has closed

/** Tells of a `change`, from this tab or another (`detail.foreign`), and of a `failure` to write. */
export const news = new EventTarget();

const channel = new BroadcastChannel(`forwardpass.${VERSION}`);
const unsaved = new Map(); // by key, until the database has them
let lastTime = 0;
let timer = null;
let closing = false;
let writing = Promise.resolve(true); // the last batch
const ownName = LEFT + newId();

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("forwardpass", VERSION);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("records", { keyPath: ["conversation", "kind", "id"] }).createIndex("kind", "kind");
  };
  opening.onsuccess = () => {
    opening.result.onversionchange = () => opening.result.close(); // for a newer page in another tab
    resolve(opening.result);
  };
  opening.onerror = () => reject(opening.error);
});

channel.onmessage = ({ data }) => data.forEach((change) => tell("change", { ...change, foreign: true }));
document.addEventListener("visibilitychange", flush);
addEventListener("storage", recover);
addEventListener("pageshow", () => (closing = false));
addEventListener("pagehide", () => {
  closing = true;
  leave();
});
recover();

/** Ids sort by the time at which they were made, and this one after `earlier` whatever the clock says. */
export function newId(earlier) {
  lastTime = Math.max(Date.now(), lastTime + 1, parseInt(earlier ?? "0", 36) + 1 || 0);
  return `${lastTime.toString(36)}-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
}

/** `fields` is read when it is written, so a growing answer is copied only a few times a second. */
export function write(key, fields = null) {
  const name = JSON.stringify(key);
  const earlier = key[1] === "about" && fields && unsaved.get(name)?.fields;
  unsaved.delete(name); // to keep the changes in order
  unsaved.set(name, { key, fields: earlier ? { ...earlier, ...fields } : fields });
  if (closing) leave();
  else if (key[1] === "file") flush(); // too large for `leave`
  else timer ??= setTimeout(flush, PAUSE);
  tell("change", { key, fields });
}

export const recordsOf = (conversation) => read((records) => records.getAll(everythingIn(conversation)));
export const recordsOfKind = (kind) => read((records) => records.index("kind").getAll(kind));

/** Resolves to whether all the changes so far are safe. Those that are not go with the next. */
export function flush() {
  clearTimeout(timer);
  timer = null;
  return (writing = writing.then(writeUnsaved));
}

async function writeUnsaved() {
  const [batch, changes] = [[...unsaved], [...unsaved.values()]];
  if (!batch.length) return true;
  try {
    const transaction = (await database).transaction("records", "readwrite");
    for (const change of changes) apply(transaction.objectStore("records"), change);
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    tell("failure", error);
    return false;
  }
  for (const [name, change] of batch) if (unsaved.get(name) === change) unsaved.delete(name);
  channel.postMessage(changes);
  return true;
}

function apply(records, { key, fields }) {
  const [conversation, kind, id] = key;
  if (!fields) records.delete(kind ? key : everythingIn(conversation));
  else if (kind !== "about") records.put({ ...fields, conversation, kind, id });
  // The one record that tabs share: each changes only its own fields.
  else records.get(key).onsuccess = ({ target }) => records.put({ ...target.result, ...fields, conversation, kind, id });
}

async function read(ask) {
  await flush();
  try {
    const asking = ask((await database).transaction("records").objectStore("records"));
    return await new Promise((resolve, reject) => {
      asking.onsuccess = () => resolve(asking.result);
      asking.onerror = () => reject(asking.error);
    });
  } catch (error) {
    tell("failure", error);
    return [];
  }
}

/** A closing page can't wait for the database, but localStorage writes at once. */
function leave() {
  const small = [...unsaved.values()].filter(({ key }) => key[1] !== "file");
  if (small.length) localStorage.setItem(ownName, JSON.stringify(small));
}

function recover() {
  for (const name of Object.keys(localStorage).filter((name) => name.startsWith(LEFT))) {
    const changes = JSON.parse(localStorage.getItem(name)) ?? [];
    localStorage.removeItem(name);
    for (const { key, fields } of changes) {
      write(key, fields);
      tell("change", { key, fields, foreign: true });
    }
    flush();
  }
}

function everythingIn(conversation) {
  return IDBKeyRange.bound([conversation], [conversation, []]);
}

function tell(type, detail) {
  news.dispatchEvent(new CustomEvent(type, { detail }));
}
