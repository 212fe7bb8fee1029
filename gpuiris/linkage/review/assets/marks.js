// The marks that have been made in this browser, on any page of the run, and what they come to.
//
// Each is an entry of its own in localStorage, under a key that no other has. So a tab never
// writes over what another tab has done. An entry has the pair's names, applications, ids and
// evidence; and mark, reviewer, time, note and saved. A page cannot tell whether a download
// succeeded, so `saved` means only that the mark may have left the browser.

const STORAGE_PREFIX = "gpuiris-review:";
const RUN_PREFIX = `${STORAGE_PREFIX}${data.token}:`;
const randomText = () => crypto.getRandomValues(new Uint32Array(2)).join("-");
const isDecision = (mark) => mark === "same" || mark === "different";
const byTime = (a, b) => a.time - b.time;

// Two people may have one name, so a subject is a name and an application.
const subjectKey = (name, application) => `${application} ${name}`;
const subjectKeys = ({ names, applications }) => names.map((name, side) => subjectKey(name, applications[side]));
const pairKey = (pair) => JSON.stringify(subjectKeys(pair).sort());

// Of the marks on one pair in order of time, those that stand. The gallery has the same rules.
function standing(history) {
  const latest = new Map();
  const reviewers = new Set();
  for (const entry of history) {
    const { mark, reviewer } = entry;
    if (mark === "reset" || (mark === "undo" && !reviewers.has(reviewer))) latest.clear();
    else if (mark === "undo") latest.delete(reviewer);
    else {
      latest.set(reviewer, entry);
      reviewers.add(reviewer);
    }
  }
  return [...latest.values()];
}

// A reviewer who is unsure does not dispute one who has decided.
function verdictOf(standingMarks) {
  const given = new Set(standingMarks.map((entry) => entry.mark));
  if (given.has("same") && given.has("different")) return "disputed";
  return ["same", "different", "unsure", "reopened"].find((mark) => given.has(mark)) ?? "";
}

// A browser may refuse storage altogether, or have no room left. Either gives undefined.
function tryStorage(action) {
  try {
    return action(localStorage);
  } catch {
    return undefined;
  }
}

const storedKeys = (prefix) => (tryStorage(Object.keys) ?? []).filter((key) => key.startsWith(prefix));
const stored = (key) => tryStorage((storage) => storage.getItem(key));
const unstore = (key) => tryStorage((storage) => storage.removeItem(key));
const store = (key, text) => tryStorage((storage) => {
  storage.setItem(key, text);
  return true;
});

class Marks {
  #entries = new Map(); // by key
  #byPair = new Map(); // each pair's entries, the oldest first
  #notStored = new Set(); // keys of the entries that only this tab holds
  #madeHere = new Set();

  reload() {
    for (const key of new Set([...this.#entries.keys(), ...storedKeys(RUN_PREFIX)])) this.receive(key);
  }

  // Take in an entry as another tab has stored or removed it.
  receive(key) {
    if (this.#notStored.has(key)) return;
    this.#drop(key);
    const text = stored(key);
    // The pages of release 0.2.0 stored no applications or evidence.
    if (text) this.#hold({ applications: [0, 0], evidence: "", ...JSON.parse(text), key });
  }

  #hold(entry) {
    const pair = pairKey(entry);
    this.#entries.set(entry.key, entry);
    this.#byPair.set(pair, [...this.on(pair), entry].sort(byTime));
  }

  #drop(key) {
    const entry = this.#entries.get(key);
    if (!entry) return;
    const pair = pairKey(entry);
    this.#entries.delete(key);
    this.#byPair.set(pair, this.on(pair).filter((other) => other !== entry));
    if (!this.on(pair).length) this.#byPair.delete(pair);
  }

  #store({ key, ...entry }) {
    if (store(key, JSON.stringify(entry))) this.#notStored.delete(key);
    else this.#notStored.add(key);
  }

  remove({ key }) {
    this.#drop(key);
    this.#notStored.delete(key);
    unstore(key);
  }

  keep(fields) {
    const entry = { ...fields, key: RUN_PREFIX + randomText() };
    this.#hold(entry);
    this.#store(entry);
    this.#madeHere.add(entry.key);
  }

  // A new mark replaces the reviewer's unsaved ones, but leaves a reset that it follows. Times
  // order the marks, so its time is past theirs and past `after`, even if this clock is slow.
  add(fields, after = 0) {
    const pair = pairKey(fields);
    for (const earlier of this.unsavedBy(fields.reviewer, pair)) {
      if (earlier.mark !== "reset" || fields.mark === "reset") this.remove(earlier);
    }
    const time = Math.max(Date.now(), after + 1, (this.on(pair).at(-1)?.time ?? 0) + 1);
    this.keep({ ...fields, time, saved: false });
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

  get pairCount() {
    return this.#byPair.size;
  }

  get unsavedCount() {
    return [...this.#byPair.values()].filter((entries) => entries.some((entry) => !entry.saved)).length;
  }

  get unsavedHere() {
    return [...this.#madeHere].some((key) => this.#entries.get(key)?.saved === false);
  }

  get forgetful() {
    return this.#notStored.size > 0;
  }

  // A mark that replaces or withdraws a saved one must keep that one's name. Returns whether any changed.
  rename(from, to) {
    let changed = false;
    for (const entries of from === to ? [] : this.#byPair.values()) {
      const own = entries.filter((entry) => entry.reviewer === from);
      if (own.some((entry) => entry.saved)) continue;
      for (const entry of own) this.#store(Object.assign(entry, { reviewer: to }));
      changed ||= own.length > 0;
    }
    return changed;
  }

  // Every mark, saved before or not. So the newest file is enough, and an `undo` always comes with
  // the mark that it withdraws: by itself it would withdraw other reviewers' marks.
  saveAsTable() {
    this.reload();
    const cell = (text) => {
      const escape = data.escapedStarts.includes(text[0]) ? "'" : "";
      return `"${escape}${text.replaceAll('"', '""')}"`;
    };
    const lines = ["\ufeffsubject_a,subject_b,id_a,id_b,mark,reviewer,time,note,application_a,application_b,evidence"];
    for (const entry of this.all.sort(byTime)) {
      const { names, ids, mark, reviewer, note, evidence } = entry;
      const time = new Date(entry.time).toISOString();
      const applications = entry.applications.map((number) => String(number || ""));
      lines.push([...names, ...ids, mark, reviewer, time, note, ...applications, evidence].map(cell).join(","));
      if (!entry.saved) this.#store(Object.assign(entry, { saved: true }));
    }
    return lines.join("\n") + "\n";
  }

  // Of every run. A pair that has unsaved marks keeps all of its entries.
  forgetSaved() {
    const entries = storedKeys(STORAGE_PREFIX).map((key) => ({ ...JSON.parse(stored(key)), key })).concat(this.all);
    const names = (entry) => JSON.stringify(entry.names.toSorted());
    const unsaved = new Set(entries.filter((entry) => !entry.saved).map(names));
    for (const entry of entries) if (!unsaved.has(names(entry))) this.remove(entry);
  }
}

const marks = new Marks();

// A reviewer who gives no name gets one for this browser. Without it, two such reviewers would
// count as one, and the later would overrule the earlier instead of disputing the pair.
const UNNAMED = stored("gpuiris-unnamed") ?? `unnamed ${randomText().slice(-6)}`;
store("gpuiris-unnamed", UNNAMED);
const reviewerName = () => byId("reviewer").value.trim() || UNNAMED;
