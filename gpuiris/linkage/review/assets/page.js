// The bar, the keyboard, and what keeps the page in step with the marks.

const undecidedCount = () => allPairs.filter((pair) => !pair.decided).length;
const searchQuery = () => byId("search").value.trim().toLowerCase();
let listedPairs = [];
let current = null; // the pair that last had the focus

const FILTERS = {
  all: () => true,
  undecided: (pair) => !pair.decided,
  decided: (pair) => pair.decided,
  unsaved: (pair) => pair.unsaved,
};
const ORDERS = {
  doubt: (section) => section.rank + (section.decided ? sections.length : 0),
  score: (section) => section.bestScore,
  size: (section) => -section.subjects,
  number: (section) => section.cluster || Number.MAX_SAFE_INTEGER,
};

// Making a mark does not call this, so nothing moves under the reviewer's hand.
function show() {
  const query = searchQuery();
  const key = ORDERS[byId("order").value];
  const found = fitting(sections.toSorted((a, b) => key(a) - key(b)), query);
  for (const section of found) section.list(query, FILTERS[byId("filter").value]);
  const shown = found.filter((section) => section.listed.length);
  byId("clusters").replaceChildren(...shown.map((section) => section.node));
  listedPairs = shown.flatMap((section) => section.listed);
  current = null;

  const counts = [shown.length, showDirectory(query), ...recordLists.map((list) => list.show(query))];
  byId("nothing").hidden = counts.some(Boolean);
  byId("nothing").replaceChildren(...whyNothingIsShown(query, found.length));
}

function whyNothingIsShown(query, filteredOut) {
  if (filteredOut) return [`No pair here is ${byId("filter").value}.`];
  if (!query) return ["No pair is left to review, and no applicant or record is listed."];
  if (!data.directory) {
    const link = element("a", "", "Look it up in all pages.");
    link.href = `../review.html#${encodeURIComponent(query)}`;
    return ["No subject or record on this page has that name. ", link];
  }
  return [
    "No subject or record of that name is in a pair, held, inconclusive or in conflict in this run. ",
    element("code", "", "gpuiris show GALLERY SUBJECT"),
    " tells whether a subject is enrolled.",
  ];
}

function showStatus() {
  refreshDirectory();
  let progress = "";
  if (allPairs.length) progress = `${numberFormat.format(undecidedCount())} of ${counted(allPairs.length, "pair")} undecided.`;
  if (pagesOfPairs.length) {
    progress = `${counted(pagesOfPairs.reduce((sum, page) => sum + page.left, 0), "pair")} undecided.`;
  }
  byId("progress").textContent = progress;

  const unsaved = marks.unsavedCount;
  let state = "Nothing unsaved";
  if (marks.pairCount) state = `${counted(marks.pairCount, "mark")} sent to downloads`;
  if (unsaved) state = `${counted(unsaved, "mark")} unsaved`;
  byId("unsaved").textContent = state;
  byId("unsaved").className = unsaved ? "warning" : "note";
  byId("storage").hidden = !marks.forgetful;
}

// `changed` are the pairs whose marks may have changed.
function marksChanged(changed = allPairs) {
  refreshPairs(changed);
  const key = UNDECIDED_PREFIX + byId("data").dataset.edition;
  if (undecidedCount() === (data.undecided ?? 0)) unstore(key);
  else store(key, undecidedCount());
  showStatus();
}

// A reviewer who gives a name after making some marks takes those marks over.
function takeOverUnnamedMarks() {
  if (marks.rename(UNNAMED, reviewerName())) marksChanged();
}

function act(pair, mark, wholeSection = false) {
  if (data.dryRun) return;
  takeOverUnnamedMarks();
  if (wholeSection) mark === "undo" ? pair.section.undoAll() : pair.section.markAll(mark);
  else if (mark === "undo") pair.undo();
  else if (mark !== "reset" || pair.verdict) pair.mark(mark);
  marksChanged(pair.section.pairs);
}

function focusOn(pair) {
  pair?.section.reveal(pair.section.listed.indexOf(pair));
}

function step(by) {
  const index = current ? listedPairs.indexOf(current) + (focusedPair() ? by : 0) : 0;
  focusOn(listedPairs[index]);
}

// The next wanted pair after the current one, going round to the top.
function nextPair(wanted) {
  const after = listedPairs.indexOf(current) + 1;
  return listedPairs.slice(after).find(wanted) ?? listedPairs.slice(0, after).find(wanted);
}

const focusedPair = () => pairOfNode.get(document.activeElement.closest(".pair"));

// The focus goes on to what the reviewer has not yet marked, and after the last to the save button.
function markByKey(mark, wholeSection) {
  const pair = focusedPair();
  if (!pair || data.dryRun) return;
  const wasDecided = pair.decided;
  act(pair, mark, wholeSection);
  if (mark === "undo" || mark === "reset" || (wasDecided && !wholeSection)) return;
  const next = nextPair((other) => !other.decided && (other.verdict === "reopened" || !other.myMark));
  if (next) focusOn(next);
  else byId("save").focus({ preventScroll: true });
}

function save() {
  if (data.dryRun) return;
  // A note that is still being typed is kept when its field loses the focus.
  if (document.activeElement.matches(".pair input")) focusedPair().node.focus();
  takeOverUnnamedMarks();
  const table = new Blob([marks.saveAsTable()], { type: "text/csv" });
  // A browser renames a file whose name is taken, and the command would then apply the old one.
  const time = new Date().toISOString().slice(0, 19).replace(/[-:]/g, "");
  const words = `marks ${byId("reviewer").value.slice(0, 40)} ${time}`;
  const download = `${words.replace(/[^\p{L}\p{N}]+/gu, "-")}.csv`;
  Object.assign(element("a"), { href: URL.createObjectURL(table), download }).click();
  for (const name of document.querySelectorAll(".file")) name.textContent = download;
  byId("sent").hidden = false;
  marksChanged();
}

const MARK_KEYS = { s: "same", d: "different", x: "unsure", u: "undo", r: "reset" };
const OTHER_KEYS = {
  j: () => step(1),
  k: () => step(-1),
  n: () => focusOn(nextPair((pair) => !pair.decided)),
  c: () => focusedPair()?.editNote(),
  "/": () => {
    byId("search").focus({ preventScroll: true });
    byId("search").select();
  },
  "]": () => document.querySelector("a[rel=next]")?.click(),
};

// Enter and Escape lead from a field to its pair, or to the first thing that is listed.
function leaveField() {
  const pair = focusedPair() ?? current ?? listedPairs[0];
  if (pair) focusOn(pair);
  else (document.querySelector("main a") ?? byId("save")).focus();
}

// On a keyboard of another script, a letter key counts as the Latin letter in its position.
function keyName({ key = "", code = "" }) {
  return (key > "\x7f" && code.startsWith("Key") ? code.slice(3) : key).toLowerCase();
}

addEventListener("keydown", (event) => {
  const key = keyName(event);
  const command = event.ctrlKey || event.metaKey;
  let action = null;
  if (command && key === "s") action = save;
  else if (command || event.altKey || event.isComposing) return;
  else if (event.target.matches("input, select")) {
    if (event.target.matches("input") && (key === "enter" || key === "escape")) action = leaveField;
  } else if (Object.hasOwn(MARK_KEYS, key)) {
    // A key that is held down must not decide pairs that nobody has seen.
    if (!event.repeat) action = () => markByKey(MARK_KEYS[key], event.shiftKey);
  } else if (Object.hasOwn(OTHER_KEYS, key)) action = OTHER_KEYS[key];
  if (!action) return;
  event.preventDefault();
  action();
});

addEventListener("focusin", (event) => {
  current = focusedPair() ?? current;
  // A browser does not scroll to an element that is in the window, even if the bar covers it.
  const covered = event.target.getBoundingClientRect().top < byId("bar").getBoundingClientRect().bottom;
  if (covered && event.target.closest("main, footer") && event.target.matches(":focus-visible")) {
    event.target.scrollIntoView({ block: "nearest" });
  }
});

new ResizeObserver(() => {
  document.documentElement.style.setProperty("--bar-height", `${byId("bar").offsetHeight}px`);
}).observe(byId("bar"));

// The reviewer's name is one for all tabs, so that nobody disputes their own marks.
const REVIEWER_KEY = "gpuiris-reviewer";

function readStorage() {
  byId("reviewer").value = stored(REVIEWER_KEY) ?? byId("reviewer").value;
  if (!data.dryRun) marks.reload();
  marksChanged();
}

// Another tab may change thousands of entries at once, so the page follows after a pause.
let pendingRefresh = 0;
addEventListener("storage", ({ key }) => {
  if (data.dryRun) return;
  if (!key || key === REVIEWER_KEY) readStorage();
  else if (key.startsWith(UNDECIDED_PREFIX)) showStatus();
  else if (key.startsWith(RUN_PREFIX)) {
    marks.receive(key);
    pendingRefresh ||= setTimeout(() => {
      pendingRefresh = 0;
      marksChanged();
    }, 100);
  }
});
addEventListener("pageshow", (event) => event.persisted && readStorage());
addEventListener("beforeunload", (event) => {
  if (marks.unsavedHere || marks.forgetful) event.preventDefault();
});

function searchForFragment() {
  byId("search").value = new URLSearchParams(`name=${location.hash.slice(1)}`).get("name");
  show();
}
addEventListener("hashchange", searchForFragment);

byId("search").oninput = byId("filter").onchange = byId("order").onchange = () => {
  show();
  // What was found may lie above the window, behind the bar.
  if (byId("bar").getBoundingClientRect().top <= 0) document.querySelector("main").scrollIntoView();
};
// The counts at the top lead to their lists, or to the first page of a long one.
for (const link of document.querySelectorAll("[data-list]")) {
  const { list } = link.dataset;
  const page = directory.find(({ kind }) => kind === list);
  if (page) link.href = page.file;
  else {
    link.onclick = (event) => {
      event.preventDefault();
      byId("search").value = "";
      show();
      byId(list).focus({ preventScroll: true });
      byId(list).scrollIntoView();
    };
  }
}
byId("save").onclick = onClick(save);
byId("forget").onclick = () => {
  if (!confirm("Forget the saved marks of every run? Any that are in no file, and have not been applied, are lost.")) return;
  marks.forgetSaved();
  storedKeys(UNDECIDED_PREFIX).forEach(unstore);
  marksChanged();
};
byId("reviewer").oninput = () => store(REVIEWER_KEY, byId("reviewer").value);
byId("reviewer").onchange = () => {
  takeOverUnnamedMarks();
  marksChanged();
};

readStorage();
searchForFragment();
