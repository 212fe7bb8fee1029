// The bar, the keyboard, and what keeps the page in step with the marks.

const allPairs = cases.flatMap((inCase) => inCase.pairs);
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
  doubt: (inCase) => inCase.rank + (inCase.decided ? cases.length : 0),
  score: (inCase) => inCase.bestScore,
  size: (inCase) => -inCase.subjects,
  number: (inCase) => inCase.cluster || Number.MAX_SAFE_INTEGER,
};

// Making a mark does not call this, so nothing moves under the reviewer's hand.
function show() {
  const query = searchQuery();
  const key = ORDERS[byId("order").value];
  const found = fitting(cases.toSorted((a, b) => key(a) - key(b)), query);
  for (const inCase of found) inCase.list(query, FILTERS[byId("filter").value]);
  const shown = found.filter((inCase) => inCase.listed.length);
  byId("clusters").replaceChildren(...shown.map((inCase) => inCase.node));
  listedPairs = shown.flatMap((inCase) => inCase.listed);
  current = null;

  const counts = [shown.length, showDirectory(query), ...recordLists.map((list) => list.show(query))];
  byId("nothing").hidden = counts.some(Boolean);
  byId("nothing").replaceChildren(...whyNothingIsShown(query, found.length));
}

function whyNothingIsShown(query, filteredOut) {
  if (filteredOut) return [`No pair here is ${byId("filter").value}.`];
  if (!query) return ["There is nothing to review."];
  if (!data.directory) {
    const link = element("a", "", "Look it up in all pages.");
    link.href = `../review.html#${encodeURIComponent(query)}`;
    return ["No subject or record on this page has that name. ", link];
  }
  return [
    "No subject or record of that name is in a pair, inconclusive or in conflict in this run. ",
    element("code", "", "gpuiris show GALLERY SUBJECT"),
    " tells whether a subject is enrolled.",
  ];
}

function showStatus() {
  const unsaved = marks.unsavedCount;
  const undecided = allPairs.filter((pair) => !pair.decided).length;
  let progress = "";
  if (allPairs.length) progress = `${numberFormat.format(undecided)} of ${counted(allPairs.length, "pair")} undecided.`;
  if (pagesOfPairs.length) {
    progress = `${counted(pagesOfPairs.reduce((sum, page) => sum + page.left, 0), "pair")} undecided.`;
  }
  byId("progress").textContent = progress;
  byId("unsaved").textContent = unsaved ? `${counted(unsaved, "mark")} unsaved` : "Nothing unsaved";
  byId("unsaved").className = unsaved ? "warning" : "note";
  byId("storage").hidden = !marks.forgetful;
}

// With no case, any pair's marks may have changed.
function marksChanged(inCase) {
  for (const changed of inCase ? [inCase] : cases) changed.refresh();
  if (pagesOfPairs.length) refreshDirectory();
  showStatus();
}

function act(pair, mark, wholeCase = false) {
  if (wholeCase) mark === "undo" ? pair.case.undoAll() : pair.case.markAll(mark);
  else mark === "undo" ? pair.undo() : pair.mark(mark);
  marksChanged(pair.case);
}

function focusOn(pair) {
  pair?.case.reveal(pair.case.listed.indexOf(pair));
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
function markByKey(mark, wholeCase) {
  const pair = focusedPair();
  if (!pair) return;
  const wasDecided = pair.decided;
  act(pair, mark, wholeCase);
  if (mark === "undo" || (wasDecided && !wholeCase)) return;
  const next = nextPair((other) => !other.decided && !other.myEntry);
  if (next) focusOn(next);
  else byId("save").focus({ preventScroll: true });
}

function save() {
  // A note that is still being typed is kept when its field loses the focus.
  if (document.activeElement.matches(".pair input")) focusedPair().node.focus();
  const table = new Blob([marks.saveAsTable()], { type: "text/csv" });
  const name = byId("reviewer").value.trim().replace(/[^\p{L}\p{N}]+/gu, "-");
  const download = name ? `marks-${name}.csv` : "marks.csv";
  Object.assign(element("a"), { href: URL.createObjectURL(table), download }).click();
  marksChanged();
}

const MARK_KEYS = { s: "same", d: "different", x: "unsure", u: "undo" };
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

// Another tab may change thousands of entries at once, so the page follows after a pause.
let pendingRefresh = 0;
addEventListener("storage", (event) => {
  if (event.key) marks.receive(event.key, event.newValue);
  else marks.reload();
  pendingRefresh ||= setTimeout(() => {
    pendingRefresh = 0;
    marksChanged();
  }, 100);
});
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  marks.reload();
  marksChanged();
});
addEventListener("beforeunload", (event) => marks.unsavedHere && event.preventDefault());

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
  const page = directory.find(({ file }) => file.includes(`/${list}-`));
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
byId("save").onclick = save;
byId("forget").onclick = () => {
  marks.forgetSaved();
  marksChanged();
};
byId("reviewer").value = tryStorage((storage) => storage.getItem("gpuiris-reviewer") ?? "") || "";
byId("reviewer").onchange = () => {
  tryStorage((storage) => storage.setItem("gpuiris-reviewer", byId("reviewer").value));
  marks.rename(UNNAMED, reviewerName());
  marksChanged();
};

marksChanged();
searchForFragment();
