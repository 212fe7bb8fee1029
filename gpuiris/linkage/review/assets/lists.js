// The lists of held applicants and of records, and the directory of a large run's pages.

const RECORDS_AT_ONCE = 200;
// A search shows this many of the names that it finds in a page, for this many pages.
const NAMES_OF_A_PAGE = 3;
const PAGES_WITH_NAMES = 20;

const tableRow = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));

class RecordList {
  #table = element("table");
  #more = button("more", "", () => this.#extend());
  #waiting = [];

  // Each row begins with the two names that can be looked up.
  constructor(kind, headings, cellsOf = (row) => row) {
    this.rows = (data[kind] ?? []).map((row) => ({ cells: cellsOf(row), text: searchable(row.slice(0, 2)) }));
    this.headings = headings;
    this.section = byId(kind);
    this.section.append(this.#table, this.#more);
  }

  // Returns how many rows fit.
  show(query) {
    this.#waiting = fitting(this.rows, query);
    const count = this.#waiting.length;
    this.section.hidden = !count;
    this.#table.replaceChildren(tableRow("th", this.headings));
    this.#extend();
    return count;
  }

  #extend() {
    this.#table.append(...this.#waiting.splice(0, RECORDS_AT_ONCE).map((row) => tableRow("td", row.cells)));
    this.#more.hidden = !this.#waiting.length;
    this.#more.textContent = `Show more (${counted(this.#waiting.length, "row")} left)`;
  }
}

const HELD_HEADINGS = ["Applicant", "Application", "Decision", "Candidate", "Reason", "What to do", "Applied"];
const heldCells = ([subject, candidate, application, decision, ...rest]) =>
  [subject, application || "", decision, candidate, ...rest];

const recordLists = [
  new RecordList("held", HELD_HEADINGS, heldCells),
  new RecordList("inconclusive", ["Subject", "Record", "Reason"]),
  new RecordList("conflicts", ["Subject", "Record", "Eye", "Group"]),
];

const directory = (data.directory ?? []).map((page) => (
  { ...page, text: searchable([page.names]), state: element("span") }
));
const pagesOfPairs = directory.filter((page) => page.pairs);

// Only a page can count its undecided pairs. It leaves the count here, under its edition, once
// this browser's marks have changed it.
const UNDECIDED_PREFIX = "gpuiris-undecided:";

function namesFound(page, query) {
  const names = page.names.split("\n").map((name) => ({ name, text: searchable([name]) }));
  const found = fitting(names, query);
  const shown = found.slice(0, NAMES_OF_A_PAGE).map(({ name }) => name).join(", ");
  return found.length > NAMES_OF_A_PAGE ? `${shown} and ${found.length - NAMES_OF_A_PAGE} more` : shown;
}

// This changes only text, so a link keeps the focus.
function refreshDirectory() {
  for (const page of pagesOfPairs) {
    page.left = Number(stored(UNDECIDED_PREFIX + page.edition) ?? page.undecided);
    page.state.textContent = page.left ? `${numberFormat.format(page.left)} undecided` : "all decided";
  }
}

// Lists the pages that fit the query, those with undecided pairs first, and returns how many do.
function showDirectory(query) {
  const pages = fitting(directory.toSorted((a, b) => !a.left - !b.left), query);
  const rows = pages.map((page, index) => {
    const link = element("a", "", page.title);
    link.href = page.file + (query ? `#${encodeURIComponent(query)}` : "");
    const holds = page.pairs
      ? `${counted(page.pairs, "pair")}, ${counted(page.clusters, "cluster")}`
      : counted(page[page.kind], page.kind === "held" ? "applicant" : "record");
    const found = query && index < PAGES_WITH_NAMES ? namesFound(page, query) : "";
    return tableRow("td", [link, holds, page.state, found]);
  });
  byId("directory").hidden = !rows.length;
  byId("directory").replaceChildren(tableRow("th", ["Page", "Holds", "State", query && "Found"]), ...rows);
  return rows.length;
}
