// A pair of subjects, with its evidence, its marks and its buttons.

const recordsOf = new Map(data.records?.map(([subject, ids]) => [subjectKey(...subject), ids]));
const subjectText = (name, application) => (application ? `${name} (application ${application})` : name);

const EXPLANATIONS = {
  disputed: "to settle it, one reviewer changes their mark; or press reset and then mark",
  reopened: "it was marked different, but the match has become stronger; mark it again",
};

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

const scored = (score, shift) => `score ${score.toFixed(3)}, shift ${shift}`;

function eyeEvidence(cells, ids, caption) {
  return element("div", "", element("small", "", ids.join(" and ")), picture(cells), element("small", "", caption));
}

// An applied mark counts from its `time`, but was saved with its `ownTime`: a clock may be fast.
const isSameMark = (entry, other) => entry.reviewer === other.reviewer && entry.time === (other.ownTime ?? other.time);

const pairOfNode = new WeakMap();

class Pair {
  #node = null;
  #controls = null;

  // `row` has the columns of the run's tables. `applied` are the marks that the run knew.
  constructor(row, section) {
    this.row = row;
    this.section = section;
    this.names = [row.subject_a, row.subject_b];
    this.applications = [row.application_a, row.application_b];
    this.subjects = subjectKeys(this);
    this.key = pairKey(this);
    this.applied = JSON.parse(row.history || "[]").map(
      ([reviewer, mark, time, ownTime]) => ({ reviewer, mark, time, ownTime }),
    );
    const records = this.subjects.flatMap((subject) => recordsOf.get(subject));
    this.text = searchable([...this.names, row.id_a, row.id_b, row.other_id_a, row.other_id_b, ...records]);
  }

  // Work out what the pair's mark will be once this browser's marks have been applied.
  weighMarks() {
    const isApplied = (entry) => this.applied.some((other) => isSameMark(entry, other));
    this.pending = marks.on(this.key).filter((entry) => !isApplied(entry));
    this.standing = standing([...this.applied, ...this.pending].sort(byTime));
    this.verdict = this.pending.length ? verdictOf(this.standing) : this.row.mark;
  }

  get decided() {
    return isDecision(this.verdict) && !this.contradicted;
  }

  get unsaved() {
    return marks.on(this.key).some((entry) => !entry.saved);
  }

  get myUnsaved() {
    return marks.unsavedBy(reviewerName(), this.key).at(-1);
  }

  // The present reviewer's standing mark, as this browser holds it or else as the run knew it.
  get myMark() {
    const mine = this.standing.find((entry) => entry.reviewer === reviewerName());
    return mine && (marks.on(this.key).find((entry) => isSameMark(entry, mine)) ?? mine);
  }

  get #fields() {
    const { names, applications, row } = this;
    return { names, applications, ids: [row.id_a, row.id_b], reviewer: reviewerName(), note: "" };
  }

  mark(mark, separation) {
    const note = mark === "undo" ? "" : this.#controls?.note.value.trim() ?? "";
    const times = this.applied.map((entry) => (entry.reviewer === reviewerName() ? entry.ownTime : entry.time));
    marks.add({ ...this.#fields, evidence: this.row.evidence, mark, note, separation }, Math.max(0, ...times));
  }

  // Only the reviewer's own mark is taken back. An unsaved one just goes.
  undo() {
    const mine = this.myMark;
    if (mine?.separation) undoSeparation(mine.separation);
    else if (this.myUnsaved) marks.remove(this.myUnsaved);
    else if (mine) {
      const mark = mine.mark === "reopened" ? "different" : mine.mark;
      if (!mine.key) marks.keep({ ...this.#fields, evidence: "", mark, time: mine.ownTime, saved: true });
      this.mark("undo");
    }
  }

  // A note is part of a mark. Where the reviewer has decided nothing, it comes with `unsure`.
  #keepNote() {
    const mark = this.myMark?.mark;
    if (mark || this.#controls.note.value.trim()) act(this, isDecision(mark) ? mark : "unsure");
  }

  get node() {
    if (!this.#node) {
      this.#node = element("div", "pair", this.#subjects(), this.#matchingEye(), this.#otherEye(), this.#buttons());
      Object.assign(this.#node, { tabIndex: -1, role: "group", ariaLabel: this.names.join(" and ") });
      pairOfNode.set(this.#node, this);
      this.refresh();
    }
    return this.#node;
  }

  #subject(side) {
    const [name, application] = [this.names[side], this.applications[side]];
    const shown = [element("b", "", name)];
    shown[0].title = `Records: ${recordsOf.get(this.subjects[side]).slice(0, 20).join(", ")}`;
    if (application) shown.push(" ", element("small", "application", `application ${application}`));
    if (this.section.subjects <= 2) return shown;
    const separate = button("separate marking", "separate", () => this.section.separate(name, application));
    separate.title = separate.ariaLabel = `Mark ${subjectText(name, application)} as different from all the others here`;
    return [...shown, separate];
  }

  #subjects() {
    const { row } = this;
    // Where no eye matches, the doubt says why the two are paired.
    const finding = [["", "one eye matches", "both eyes match"][row.eyes_matched]];
    if (row.swapped) finding.push("sides swapped");
    if (row.presented) finding.push(`presented ${row.presented}`);
    const lines = [element("div", "note", finding.filter(Boolean).join(", "))];
    if (row.doubt) lines.push(element("div", "", element("span", "doubt", `doubtful: ${row.doubt}`)));
    if (row.note) lines.push(element("div", "note", row.note));
    const [a, b] = [0, 1].map((side) => element("span", "subject", ...this.#subject(side)));
    return element("div", "", a, " and ", b, ...lines);
  }

  #matchingEye() {
    const { row } = this;
    if (row.score === null || !row.valid_bits) return element("small", "", "No eyes to compare.");
    return eyeEvidence(row.picture, [row.id_a, row.id_b], `${scored(row.score, row.shift)}, ${row.valid_bits} bits`);
  }

  #otherEye() {
    const { row } = this;
    const matches = row.eyes_matched === 2;
    if (row.other_unusable && !matches) {
      return element("small", "", "The other eye is unusable, so it tells nothing either way.");
    }
    if (row.other_score === null) return element("small", "", "No other eye to compare.");
    const caption = scored(row.other_score, row.other_shift) + (row.eyes_matched === 1 ? ", no match" : "");
    return eyeEvidence(row.other_picture, [row.other_id_a, row.other_id_b], caption);
  }

  #buttons() {
    const [undo, reset, ...choices] = ["undo", "reset", "same", "different", "unsure"].map(
      (mark) => button(mark, mark, () => act(this, mark)),
    );
    undo.title = "Take back your own mark";
    reset.title = "Withdraw every reviewer's marks on this pair";
    const note = Object.assign(element("input"), { placeholder: "Note", ariaLabel: "Note" });
    note.onchange = () => this.#keepNote();
    const verdict = element("span", "verdict");
    this.#controls = { choices, reset, note, verdict };
    return element("div", "", element("div", "marking", ...choices, undo, note), element("div", "", verdict, reset));
  }

  editNote() {
    this.#controls.note.focus();
  }

  #verdictText() {
    const reviewers = this.pending.length
      ? this.standing.map((entry) => entry.reviewer).filter(Boolean).sort().join("; ")
      : this.row.reviewer;
    const words = [this.verdict && reviewers ? `${this.verdict} (${reviewers})` : this.verdict];
    words.push(EXPLANATIONS[this.verdict]);
    if (this.contradicted) words.push("contradicted: other pairs still join them");
    const outdated = (entry) => entry.evidence && entry.evidence !== this.row.evidence;
    if (this.standing.some(outdated)) words.push("the evidence has changed since it was marked");
    if (this.unsaved) words.push(this.verdict ? "unsaved" : "withdrawn, unsaved");
    return words.filter(Boolean).join("; ");
  }

  refresh() {
    if (!this.#node) return;
    const { choices, reset, note, verdict } = this.#controls;
    const mine = this.myMark;
    verdict.textContent = this.#verdictText();
    for (const choice of choices) choice.ariaPressed = choice.className === (mine?.mark ?? this.verdict);
    reset.hidden = data.dryRun || this.standing.every((entry) => entry.reviewer === reviewerName());
    if (note !== document.activeElement) note.value = mine?.note ?? "";
    this.#node.classList.toggle("decided", this.decided);
  }
}
