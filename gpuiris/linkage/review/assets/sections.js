// Clusters and groups of doubtful pairs, and the marks that contradict each other.

const PAIRS_AT_FIRST = 10; // of a section, and then PAIRS_MORE at a time
const PAIRS_MORE = 100;

class Section {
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
    return element("div", "heading", element("h3", "", title), ...weaknesses, element("div", "marking", ...buttons));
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
    // A small section stays whole in a search, as its other pairs bear on the subject.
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

  // Pairs that have been decided or put in question keep their marks, unless they are reset.
  markAll(mark) {
    const wanted = (pair) => (mark === "reset" ? pair.verdict : ["", "unsure"].includes(pair.verdict));
    for (const pair of this.listed.filter(wanted)) pair.mark(mark);
  }

  // While the reviewer has unsaved marks here, only those are taken back.
  undoAll() {
    const unsaved = this.listed.filter((pair) => pair.myUnsaved);
    if (unsaved.length) {
      for (const pair of unsaved) if (pair.myUnsaved) pair.undo();
    } else {
      // Undoing a separation in one pair has undone it in the others too.
      for (const pair of this.listed) if (!pair.myUnsaved) pair.undo();
    }
  }

  // Mark a subject as different in every pair that it has in the section, on this page or not.
  separate(name, application) {
    takeOverUnnamedMarks();
    const separation = randomText();
    const subject = subjectKey(name, application);
    const shown = this.pairs.filter((pair) => pair.subjects.includes(subject));
    for (const pair of shown) pair.mark("different", separation);
    const marked = new Set(shown.flatMap((pair) => pair.subjects));
    const hasOtherPairs = this.others?.some((other) => subjectKey(...other) === subject);
    for (const [otherName, otherApplication] of hasOtherPairs ? this.others : []) {
      if (marked.has(subjectKey(otherName, otherApplication))) continue;
      const pair = { names: [name, otherName], applications: [application, otherApplication], ids: ["", ""] };
      marks.add({ ...pair, evidence: "", mark: "different", reviewer: reviewerName(), note: "", separation });
    }
    marksChanged();
  }
}

// A pair that the reviewer has marked again since keeps its new mark.
function undoSeparation(separation) {
  for (const entry of marks.all.filter((entry) => entry.separation === separation)) {
    if (!entry.saved) marks.remove(entry);
    else if (standing(marks.on(pairKey(entry))).includes(entry)) {
      marks.add({ ...entry, mark: "undo", note: "", separation: undefined });
    }
  }
}

const rowsOfPairs = (data.pairs ?? []).map((values) =>
  Object.fromEntries(values.map((value, index) => [data.columns[index], value])));
const sections = (data.sections ?? []).map((described, rank) =>
  new Section(described, rowsOfPairs.splice(0, described.shown), rank));
const allPairs = sections.flatMap((section) => section.pairs);

// The pairs that are marked different, and whose subjects other pairs of this page still join.
function contradictedOnPage(markOf) {
  const different = allPairs.filter((pair) => markOf(pair) === "different");
  const leaders = new Map();
  const leader = (subject) => {
    if (!leaders.has(subject)) return subject;
    leaders.set(subject, leader(leaders.get(subject)));
    return leaders.get(subject);
  };
  for (const pair of different.length ? allPairs : []) {
    const matches = pair.row.matching_pairs && !pair.row.doubt;
    const [a, b] = pair.subjects.map(leader);
    if (a !== b && (markOf(pair) === "same" || (matches && markOf(pair) !== "different"))) leaders.set(b, a);
  }
  return new Set(different.filter(({ subjects }) => leader(subjects[0]) === leader(subjects[1])));
}

const contradictedAtFirst = contradictedOnPage((pair) => pair.row.mark);

// Bring the pairs whose marks have changed up to date, and any others that this affects.
function refreshPairs(changed) {
  for (const pair of changed) pair.weighMarks();
  const contradicted = contradictedOnPage((pair) => pair.verdict);
  const toRefresh = new Set(changed);
  for (const pair of allPairs) {
    // Only the run can tell what is joined by pairs that are not on this page.
    const elsewhere = pair.row.contradicted && !contradictedAtFirst.has(pair) && !pair.pending.length;
    const isContradicted = elsewhere || contradicted.has(pair);
    if (isContradicted !== pair.contradicted) toRefresh.add(pair);
    pair.contradicted = isContradicted;
  }
  for (const pair of toRefresh) pair.refresh();
}
