// The marks that have been made in this browser, on any page of the run.
//
// Each is an entry of its own in localStorage, under a key that no other has. So a tab never
// writes over what another tab has done. An entry has: key, names (two subjects), ids, mark,
// reviewer, time, note, saved, and the page on which it was made with the pair's mark in the run.

const STORAGE_PREFIX = "gpuiris-review:";
const RUN_PREFIX = `${STORAGE_PREFIX}${data.token}:`;
const randomText = () => crypto.getRandomValues(new Uint32Array(2)).join("-");
const pairKey = (names) => JSON.stringify(names.toSorted());
const isDecision = (mark) => mark === "same" || mark === "different";

// A browser may refuse storage altogether, or have no room left.
function tryStorage(action) {
  try {
    return action(localStorage) ?? true;
  } catch {
    return false;
  }
}

class Marks {
  #entries = new Map(); // by key
  #byPair = new Map(); // each pair's entries, the oldest first
  #notStored = new Set(); // keys of the entries that only this tab holds
  #madeHere = new Set();

  constructor() {
    this.reload();
  }

  reload() {
    const stored = new Map();
    tryStorage((storage) => {
      for (const key of Object.keys(storage)) {
        if (key.startsWith(RUN_PREFIX)) stored.set(key, storage.getItem(key));
      }
    });
    for (const key of this.#entries.keys()) {
      if (!stored.has(key) && !this.#notStored.has(key)) this.#drop(key);
    }
    for (const [key, text] of stored) this.receive(key, text);
  }

  // Take in an entry as another tab has stored it. A `text` of null means that it was removed.
  receive(key, text) {
    if (!key.startsWith(RUN_PREFIX) || this.#notStored.has(key)) return;
    this.#drop(key);
    if (text) this.#hold({ ...JSON.parse(text), key });
  }

  #hold(entry) {
    const pair = pairKey(entry.names);
    this.#entries.set(entry.key, entry);
    this.#byPair.set(pair, [...this.on(pair), entry].sort((a, b) => a.time - b.time));
  }

  #drop(key) {
    const entry = this.#entries.get(key);
    if (!entry) return;
    const pair = pairKey(entry.names);
    this.#entries.delete(key);
    this.#byPair.set(pair, this.on(pair).filter((other) => other !== entry));
  }

  #store({ key, ...entry }) {
    const write = (storage) => storage.setItem(key, JSON.stringify(entry));
    // If there is no room, other runs give up the marks that have been saved.
    const makeRoom = (storage) => {
      for (const other of Object.keys(storage)) {
        const ofOtherRun = other.startsWith(STORAGE_PREFIX) && !other.startsWith(RUN_PREFIX);
        if (ofOtherRun && JSON.parse(storage.getItem(other)).saved) storage.removeItem(other);
      }
    };
    const stored = tryStorage(write) || (!this.forgetful && tryStorage(makeRoom) && tryStorage(write));
    if (stored) this.#notStored.delete(key);
    else this.#notStored.add(key);
  }

  remove(entry) {
    this.#drop(entry.key);
    this.#notStored.delete(entry.key);
    tryStorage((storage) => storage.removeItem(entry.key));
  }

  // It replaces the reviewer's earlier mark on the pair, if that has not been saved.
  add(fields) {
    for (const earlier of this.unsavedBy(fields.reviewer, pairKey(fields.names))) {
      if (earlier.mark !== "undo") this.remove(earlier);
    }
    // Times never repeat or run backwards, since they order the marks.
    const time = Math.max(Date.now(), (this.on(pairKey(fields.names)).at(-1)?.time ?? 0) + 1);
    const entry = { ...fields, key: RUN_PREFIX + randomText(), time, saved: false };
    this.#hold(entry);
    this.#store(entry);
    this.#madeHere.add(entry.key);
  }

  on(pair) {
    return this.#byPair.get(pair) ?? [];
  }

  unsavedBy(reviewer, pair) {
    return this.on(pair).filter((entry) => entry.reviewer === reviewer && !entry.saved);
  }

  get all() {
    return [...this.#entries.values()];
  }

  get pairs() {
    return [...this.#byPair.keys()].filter((pair) => this.on(pair).length);
  }

  get unsavedCount() {
    let count = 0;
    for (const entries of this.#byPair.values()) count += entries.some((entry) => !entry.saved);
    return count;
  }

  get unsavedHere() {
    return [...this.#madeHere].some((key) => this.#entries.get(key)?.saved === false);
  }

  get forgetful() {
    return this.#notStored.size > 0;
  }

  // The last undo on a pair, if any, and then each reviewer's latest mark since.
  standing(pair) {
    const entries = this.on(pair);
    const undone = entries.findLastIndex((entry) => entry.mark === "undo");
    const latest = new Map(entries.slice(undone + 1).map((entry) => [entry.reviewer, entry]));
    return { undo: entries[undone], latest: [...latest.values()] };
  }

  // What the pair's mark will be once these are applied. `inRun` has its mark and reviewer so far.
  verdict(pair, inRun) {
    const { undo, latest } = this.standing(pair);
    const replaced = undo || latest.some((entry) => entry.reviewer === inRun.reviewer);
    const counting = inRun.mark && !replaced ? [inRun, ...latest] : latest;
    const decisions = new Set(counting.map((entry) => entry.mark).filter((mark) => mark !== "unsure"));
    const agreed = [...decisions][0] ?? (counting.length ? "unsure" : "");
    const reviewers = new Set(counting.flatMap((entry) => entry.reviewer.split("; ")).filter(Boolean));
    return { mark: decisions.size > 1 ? "disputed" : agreed, reviewers: [...reviewers].join("; ") };
  }

  rename(from, to) {
    for (const entry of this.all.filter((entry) => entry.reviewer === from && !entry.saved)) {
      this.#store(Object.assign(entry, { reviewer: to }));
    }
  }

  // A table of every standing mark, saved before or not, so that the newest file is enough.
  saveAsTable() {
    this.reload();
    const cell = (text) => {
      const escape = data.escapedStarts.includes(text[0]) ? "'" : "";
      return `"${escape}${text.replaceAll('"', '""')}"`;
    };
    const lines = ["\ufeffsubject_a,subject_b,id_a,id_b,mark,reviewer,time,note"];
    const entries = this.pairs.flatMap((pair) => {
      const { undo, latest } = this.standing(pair);
      return undo ? [undo, ...latest] : latest;
    });
    for (const { names, ids, mark, reviewer, time, note } of entries.sort((a, b) => a.time - b.time)) {
      lines.push([...names, ...ids, mark, reviewer, new Date(time).toISOString(), note].map(cell).join(","));
    }
    for (const entry of this.all.filter((entry) => !entry.saved)) {
      this.#store(Object.assign(entry, { saved: true }));
    }
    return lines.join("\n") + "\n";
  }

  // A pair that has unsaved marks keeps all of its entries.
  forgetSaved() {
    for (const entries of this.pairs.map((pair) => this.on(pair))) {
      if (entries.every((entry) => entry.saved)) entries.forEach((entry) => this.remove(entry));
    }
  }
}

const marks = new Marks();

// A reviewer who gives no name gets one for this browser. Without it, two such reviewers would
// count as one, and the later would overrule the earlier instead of disputing the pair.
const UNNAMED = (() => {
  const made = `unnamed ${randomText().slice(-6)}`;
  return tryStorage((storage) => (storage["gpuiris-unnamed"] ??= made)) || made;
})();
const reviewerName = () => byId("reviewer").value.trim() || UNNAMED;
