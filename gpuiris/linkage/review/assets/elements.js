// What every part of the page uses.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// Strings become text nodes, so a label is never read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// A double click counts once.
const onClick = (action) => (event) => {
  if (event.detail < 2) action();
};

function button(className, label, action) {
  return Object.assign(element("button", className, label), { onclick: onClick(action) });
}

const numberFormat = new Intl.NumberFormat("en");
const counted = (count, noun) => `${numberFormat.format(count)} ${noun}${count === 1 ? "" : "s"}`;

// Names are searched as lines of one text. The fit is 2 for a whole name, 1 for a part, or 0.
const searchable = (names) => `\n${names.join("\n")}\n`.toLowerCase();
function fit(text, query) {
  if (!text.includes(query)) return 0;
  return query && text.includes(`\n${query}\n`) ? 2 : 1;
}

// The items whose `text` holds the query, with those that hold it as a whole name first.
function fitting(items, query) {
  const byFit = [[], [], []];
  for (const item of items) byFit[fit(item.text, query)].push(item);
  return byFit[2].concat(byFit[1]);
}
