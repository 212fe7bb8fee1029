"use strict";
const { token, clusters } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Marks outlast a reload where the browser allows storage. Only a saved file counts.
const marks = new Map();
let unsaved = false;
try {
  for (const entry of JSON.parse(localStorage.getItem(token)) ?? []) marks.set(...entry);
} catch {}
const keyOf = (pair) => JSON.stringify([pair.subject_a, pair.subject_b, pair.id_a, pair.id_b]);

// Strings become text nodes, so a label is never read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function drawn(rows) {
  const canvas = Object.assign(element("canvas", ""), { width: rows[0].length, height: rows.length });
  const colours = [...Array(5).fill("#E69F00"), "#F0C060", "#F5E2B8", "#A8CCE3", "#58A0CC", "#0072B2"];
  const context = canvas.getContext("2d");
  rows.forEach((row, y) => [...row].forEach((cell, x) => {
    context.fillStyle = colours[cell] ?? "#ddd";
    context.fillRect(x, y, 1, 1);
  }));
  return canvas;
}

function eye(picture, ids, text) {
  return element("div", "", element("small", "", ids.join(" and ")), drawn(picture), element("small", "", text));
}

function buttons(pair) {
  const made = ["same", "different"].map((mark) => {
    const button = element("button", mark, mark);
    button.onclick = () => {
      marks.get(keyOf(pair)) === mark ? marks.delete(keyOf(pair)) : marks.set(keyOf(pair), mark);
      unsaved = true;
      try {
        localStorage.setItem(token, JSON.stringify([...marks]));
      } catch {}
      refresh();
    };
    return button;
  });
  function refresh() {
    for (const button of made) button.ariaPressed = marks.get(keyOf(pair)) === button.className;
    byId("marked").textContent = `${marks.size} marked`;
  }
  refresh();
  return element("div", "", made[0], " ", made[1]);
}

function pairRow(pair) {
  const verdict = pair.eyes_matched === 2 ? "both eyes match" : "one eye matches";
  const first = `score ${pair.score.toFixed(3)}, shift ${pair.shift}, ${pair.valid_bits} bits`;
  const other = pair.other_score === null
    ? element("small", "", "No other eye to compare.")
    : eye(pair.pictures[1], [pair.other_id_a, pair.other_id_b],
      `score ${pair.other_score.toFixed(3)}, shift ${pair.other_shift}${pair.eyes_matched === 2 ? "" : ", no match"}`);
  const names = element("div", "", element("b", "", pair.subject_a), " and ", element("b", "", pair.subject_b),
    element("div", "note", verdict + (pair.swapped ? ", sides swapped" : "")));
  return element("div", "pair", names, eye(pair.pictures[0], [pair.id_a, pair.id_b], first), other, buttons(pair));
}

clusters.forEach((cluster, place) => {
  const more = cluster.links > cluster.pairs.length ? `; the weakest ${cluster.pairs.length} of ${cluster.links} pairs` : "";
  cluster.place = place;
  cluster.text = cluster.pairs.flatMap((p) => [p.subject_a, p.subject_b, p.id_a, p.id_b, p.other_id_a, p.other_id_b]).join("\n").toLowerCase();
  cluster.node = element("section", "cluster", `Cluster ${cluster.number}: ${cluster.subjects} subjects${more}`,
    ...cluster.doubts.map((doubt) => element("span", "doubt", doubt)), ...cluster.pairs.map(pairRow));
});

function show() {
  const key = { doubt: (c) => c.place, score: (c) => c.worst, size: (c) => -c.subjects, number: (c) => c.number }[byId("order").value];
  const found = clusters.filter((cluster) => cluster.text.includes(byId("search").value.trim().toLowerCase()));
  byId("clusters").replaceChildren(...found.sort((a, b) => key(a) - key(b)).map((cluster) => cluster.node));
  if (!found.length) byId("clusters").append(element("p", "note", "No cluster shown here fits."));
}

function save() {
  const cell = (text) => `"${text.replace(/^(?=[=+\-@\t\r\n'])/, "'").replaceAll('"', '""')}"`;
  const rows = [...marks].map(([key, mark]) => [...JSON.parse(key), mark].map(cell).join(","));
  const table = new Blob(["\ufeffsubject_a,subject_b,id_a,id_b,mark\n", ...rows.map((row) => row + "\n")], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(table), download: "marks.csv" }).click();
  unsaved = false;
}

byId("search").oninput = byId("order").onchange = show;
byId("save").onclick = save;
addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
show();
