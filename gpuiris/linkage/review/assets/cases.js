// Clusters and groups of doubtful pairs, with the evidence and the buttons of each pair.

const PAIRS_AT_FIRST = 10; // of a case, and then PAIRS_MORE at a time
const PAIRS_MORE = 100;
const recordsOf = new Map(data.records);

// By the tenths of a cell's valid bits that agree. Half of them agree by chance.
const CELL_COLOURS = [
  ...Array(5).fill([230, 159, 0]),
  [240, 192, 96], [245, 226, 184], [168, 204, 227], [88, 160, 204], [0, 114, 178],
];
const MASKED_COLOUR = [221, 221, 221];

function picture(cells) {
  const image = new ImageData(cells.length / data.pictureRows, data.pictureRows);
  image.data.fill(255);
  for (let index = 0; index < cells.length; index++) {
    image.data.set(CELL_COLOURS[cells[index]] ?? MASKED_COLOUR, 4 * index);
  }
  const canvas = Object.assign(element("canvas"), { width: image.width, height: image.height });
  // The option keeps a page's thousand canvases off the graphics card.
  canvas.getContext("2d", { willReadFrequently: true }).putImageData(image, 0, 0);
  return canvas;
}

function eyeEvidence(cells, ids, caption) {
  return element("div", "", element("small", "", ids.join(" and ")), picture(cells), element("small", "", caption));
}

const pairOfNode = new WeakMap();

class Pair {
  #node = null;
  #controls = null;

  // `row` has the columns of the run's tables. The mark in it is the one that the run knew.
  constructor(row, inCase) {
    this.row = row;
    this.case = inCase;
    this.names = [row.subject_a, row.subject_b];
    this.key = pairKey(this.names);
    const records = this.names.flatMap((name) => recordsOf.get(name));
    this.text = searchable([...this.names, row.id_a, row.id_b, row.other_id_a, row.other_id_b, ...records]);
  }

  get decided() {
    return isDecision(this.verdict.mark) && !this.contradicted;
  }

  get unsaved() {
    return marks.on(this.key).some((entry) => !entry.saved);
  }

  // The present reviewer's standing mark, if it was made in this browser.
  get myEntry() {
    return marks.standing(this.key).latest.find((entry) => entry.reviewer === reviewerName());
  }

  mark(mark, extra = {}) {
    const { row } = this;
    const note = mark === "undo" ? "" : this.#controls?.note.value.trim() ?? "";
    const inRun = { mark: row.mark, reviewer: row.reviewer, contradicted: row.contradicted };
    const fields = { names: this.names, ids: [row.id_a, row.id_b], mark, reviewer: reviewerName(), note };
    marks.add({ ...fields, page: data.file, inRun, ...extra });
  }

  // An unsaved mark just goes. One that has left the browser is withdrawn by a mark of `undo`.
  undo() {
    const unsaved = marks.unsavedBy(reviewerName(), this.key).at(-1);
    const separation = this.myEntry?.separation;
    if (separation) {
      for (const entry of marks.all.filter((entry) => entry.separation === separation)) {
        if (entry.saved) marks.add({ ...entry, mark: "undo", note: "", separation: undefined });
        else marks.remove(entry);
      }
    } else if (unsaved) marks.remove(unsaved);
    else if (this.verdict.mark) this.mark("undo");
  }

  // A note is part of a mark. Where the reviewer has made none, it comes with `unsure`.
  #keepNote() {
    const { row } = this;
    const stands = row.reviewer.split("; ").includes(reviewerName()) && !marks.standing(this.key).undo;
    const mine = this.myEntry?.mark ?? (stands && isDecision(row.mark) ? row.mark : "");
    if (mine || this.#controls.note.value.trim()) this.mark(mine || "unsure");
    marksChanged(this.case);
  }

  get node() {
    if (!this.#node) {
      this.#node = element("div", "pair", this.#subjects(), ...this.#eyes(), this.#buttons());
      Object.assign(this.#node, { tabIndex: -1, role: "group", ariaLabel: this.names.join(" and ") });
      pairOfNode.set(this.#node, this);
      this.refresh();
    }
    return this.#node;
  }

  #subjects() {
    const { row } = this;
    const subject = (name) => {
      const shown = element("b", "", name);
      shown.title = `Records: ${recordsOf.get(name).slice(0, 20).join(", ")}`;
      if (this.case.subjects <= 2) return [shown];
      const separate = button("separate", "separate", () => this.case.separate(name));
      separate.title = separate.ariaLabel = `Mark ${name} as different from all the others here`;
      return [shown, separate];
    };
    let finding = row.eyes_matched === 2 ? "both eyes match" : "one eye matches";
    if (row.swapped) finding += ", sides swapped";
    if (!row.matching_pairs) finding = "no match; paired only by a mark";
    const lines = [element("div", "note", finding)];
    if (row.doubt) lines.push(element("div", "", element("span", "doubt", `doubtful: ${row.doubt}`)));
    if (row.note) lines.push(element("div", "note", row.note));
    return element("div", "", ...subject(row.subject_a), " and ", ...subject(row.subject_b), ...lines);
  }

  #eyes() {
    const { row } = this;
    const scored = (score, shift) => `score ${score.toFixed(3)}, shift ${shift}`;
    const first = row.score === null || !row.valid_bits
      ? element("small", "", "No eyes to compare.")
      : eyeEvidence(row.picture, [row.id_a, row.id_b], `${scored(row.score, row.shift)}, ${row.valid_bits} bits`);
    const other = row.other_score === null
      ? element("small", "", "No other eye to compare.")
      : eyeEvidence(
        row.other_picture,
        [row.other_id_a, row.other_id_b],
        scored(row.other_score, row.other_shift) + (row.eyes_matched === 2 ? "" : ", no match"),
      );
    return [first, other];
  }

  #buttons() {
    // A second press takes the mark back, unless that would lose a note.
    const toggle = (mark) => act(this, this.myEntry?.mark === mark && !this.myEntry.note ? "undo" : mark);
    const choices = ["same", "different", "unsure"].map((mark) => button(mark, mark, () => toggle(mark)));
    const undo = button("undo", "undo", () => act(this, "undo"));
    const note = Object.assign(element("input"), { placeholder: "Note", ariaLabel: "Note" });
    note.onchange = () => this.#keepNote();
    this.#controls = { choices, note, verdict: element("span", "verdict") };
    return element("div", "", ...choices, undo, note, element("div", "", this.#controls.verdict));
  }

  editNote() {
    this.#controls.note.focus();
  }

  refresh() {
    if (!this.#node) return;
    const { choices, note, verdict } = this.#controls;
    const { mark, reviewers } = this.verdict;
    const words = [mark && (reviewers ? `${mark} (${reviewers})` : mark)];
    if (mark === "disputed") words.push("to settle it, undo and then mark");
    if (this.contradicted) words.push("contradicted: other pairs still join them");
    if (this.unsaved) words.push(mark ? "unsaved" : "undone, unsaved");
    const text = words.filter(Boolean).join("; ");
    if (verdict.textContent !== text) verdict.textContent = text;
    const mine = this.myEntry;
    for (const choice of choices) choice.ariaPressed = choice.className === (mine?.mark ?? mark);
    if (note !== document.activeElement) note.value = mine?.note ?? "";
    this.#node.classList.toggle("decided", this.decided);
  }
}

class Case {
  #list = element("div");
  #more = button("more", "", () => this.reveal(this.#list.childElementCount));

  // `cluster` is 0 for pairs that link nothing. `others` names the subjects that have pairs beside
  // those shown here, and is null if they are too many to name.
  constructor(described, rows, rank) {
    Object.assign(this, described, { pairCount: described.pairs, rank });
    this.pairs = rows.map((row) => new Pair(row, this));
    this.text = this.pairs.map((pair) => pair.text).join("");
    this.bestScore = Math.min(...rows.map((row) => row.score ?? 1));
    this.listed = [];
    this.refresh();
    this.node = element("section", "cluster", this.#heading(), ...this.#explanation(), this.#list, this.#more);
  }

  get decided() {
    return this.pairs.every((pair) => pair.decided);
  }

  #heading() {
    const cleared = this.pairs.every((pair) => pair.row.mark === "different");
    const kind = `${cleared ? "Cleared" : "Doubtful"} ${this.pairCount > 1 ? "pairs" : "pair"}`;
    let title = `${this.cluster ? `Cluster ${this.cluster}` : kind}: ${counted(this.subjects, "subject")}`;
    if (this.pairCount > 1) title += `, ${counted(this.pairCount, "pair")}`;
    if (this.parts > 1) title += ` (part ${this.part} of ${this.parts})`;
    const actions = [["same", "all same"], ["different", "all different"], ["undo", "undo all"]];
    const buttons = this.pairs.length > 1
      ? actions.map(([mark, label]) => button(`all-${mark}`, label, () => act(this.pairs[0], mark, true)))
      : [];
    const weaknesses = this.weaknesses.map((weakness) => element("span", "doubt", weakness));
    return element("div", "heading", element("h3", "", title), ...weaknesses, element("div", "", ...buttons));
  }

  #explanation() {
    if (this.shown === this.pairCount) return [];
    const reach = this.others ? "from all the others, shown or not" : "in the pairs on this page";
    const text = `This page has ${this.shown} of the pairs, and every member is in a pair on ` +
      `${this.parts > 1 ? "one of its pages" : "it"}. "Separate" marks a subject as different ${reach}.`;
    return [element("p", "note", text)];
  }

  // Choose the pairs to list, the undecided first, and show the first few.
  list(query, wanted) {
    const pairs = this.pairs.filter(wanted).sort((a, b) => a.decided - b.decided);
    const found = fitting(pairs, query);
    // A small case stays whole in a search, as its other pairs bear on the subject.
    this.listed = found.length && pairs.length <= PAIRS_AT_FIRST ? pairs : found;
    if (!this.listed.length) return;
    this.#list.replaceChildren();
    this.#extend(PAIRS_AT_FIRST);
  }

  #extend(count) {
    this.#list.append(...this.listed.slice(this.#list.childElementCount, count).map((pair) => pair.node));
    const rest = this.listed.length - this.#list.childElementCount;
    this.#more.hidden = !rest;
    this.#more.textContent = rest ? `Show more (${counted(rest, "pair")} left)` : "";
  }

  // Move the focus to a listed pair, after showing as many as that takes.
  reveal(index) {
    if (index >= this.#list.childElementCount) this.#extend(index + PAIRS_MORE);
    const { node } = this.listed[index];
    node.focus({ preventScroll: true });
    node.scrollIntoView({ block: "nearest" });
  }

  // Pairs that have been decided or disputed keep their marks.
  markAll(mark) {
    for (const pair of this.listed) {
      if (["", "unsure"].includes(pair.verdict.mark)) pair.mark(mark);
    }
  }

  // While the reviewer has unsaved marks here, only those are taken back.
  undoAll() {
    const mine = (pair) => marks.unsavedBy(reviewerName(), pair.key).length > 0;
    const wanted = this.listed.some(mine) ? mine : (pair) => marks.verdict(pair.key, pair.row).mark;
    for (const pair of this.listed) if (wanted(pair)) pair.undo();
  }

  // Mark a subject as different in every pair that it has in the case, on this page or not.
  separate(name) {
    const separation = randomText();
    const shown = this.pairs.filter((pair) => pair.names.includes(name));
    for (const pair of shown) pair.mark("different", { separation });
    const marked = new Set(shown.flatMap((pair) => pair.names));
    for (const other of this.others?.includes(name) ? this.others : []) {
      if (marked.has(other)) continue;
      const names = [name, other];
      marks.add({ names, ids: ["", ""], mark: "different", reviewer: reviewerName(), note: "", separation });
    }
    marksChanged();
  }

  // Work out each pair's verdict, and which marks of `different` the other pairs contradict.
  refresh() {
    const leaders = new Map();
    const leader = (name) => {
      while (leaders.has(name)) name = leaders.get(name);
      return name;
    };
    for (const pair of this.pairs) {
      pair.verdict = marks.verdict(pair.key, pair.row);
      const matches = this.cluster && pair.row.matching_pairs && !pair.row.doubt;
      const links = pair.verdict.mark === "same" || (matches && pair.verdict.mark !== "different");
      const [a, b] = pair.names.map(leader);
      if (links && a !== b) leaders.set(b, a);
    }
    for (const pair of this.pairs) {
      // Pairs that are not on this page may join them too. Only the run can tell.
      const elsewhere = this.shown < this.pairCount && pair.row.contradicted && !marks.on(pair.key).length;
      const joined = leader(pair.names[0]) === leader(pair.names[1]) || elsewhere;
      pair.contradicted = pair.verdict.mark === "different" && joined;
      pair.refresh();
    }
  }
}

const cases = (() => {
  const rows = JSON.parse(byId("pairs").textContent).map((values) =>
    Object.fromEntries(values.map((value, index) => [data.columns[index], value])));
  return (data.cases ?? []).map((described, rank) => new Case(described, rows.splice(0, described.shown), rank));
})();
