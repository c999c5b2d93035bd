// Many records: the searchable list, the riskiest sentences, and the URL fragment that selects one.

const SENTENCES_PER_PAGE = 50;
const FILTERS = {
  "All records": () => true,
  "With unsupported sentences": (row) => row.unsupportedCount > 0,
  "With wrong markers": (row) => row.wrongMarkerCount > 0,
};

// Null if the page was pasted into another document, where its static content remains.
const main = document.querySelector(".knot-document > main");
const rows = Array.from(document.querySelectorAll(".knot-document > script.entry"), createRow);
let visibleRows = rows;
let selectedRow = null; // Null while the riskiest sentences are shown.
let sentenceTable = null; // Reused until the filter changes.
let lastFollowedLink = null;

function createRow(script, index) {
  const entry = JSON.parse(script.textContent);
  script.remove();
  return {
    entry,
    fragment: `#record-${index + 1}`,
    unsupportedCount: entry.statements.filter(isUnsupported).length,
    wrongMarkerCount: entry.statements.flatMap(getWrongMarkers).length,
  };
}

function getSearchText(row) {
  const { id, question, response, turns, units } = row.entry;
  row.searchText ??= [id, question, response, turns.map((turn) => turn.text), units.map(Object.values)]
    .flat(2).join("\n").toLowerCase();
  return row.searchText;
}

function getSentenceFragment(row, index) {
  return index < 0 ? row.fragment : `${row.fragment}-sentence-${index + 1}`;
}

function createSentenceRow({ row, statement, index }) {
  const { id, question } = row.entry, support = formatScore(statement.support);
  const onclick = (event) => { lastFollowedLink = event.currentTarget; };
  return createElement("tr", {},
    createElement("td", {}, isUnsupported(statement)
      ? createBadge("danger", `✗ ${support}`) : createBadge("success", `✓ ${support}`)),
    createElement("td", { dir: "auto" },
      createElement("a", { href: getSentenceFragment(row, index), onclick },
        truncateEnd(statement.text, 600))),
    createElement("td.note", { dir: "auto" }, statement.reason),
    createElement("td.note", { title: id },
      createElement("div.clamped", { dir: "auto" }, truncateEnd(question, 200))));
}

function createSentenceTable() {
  const claims = visibleRows
    .flatMap((row) => row.entry.statements.map((statement, index) => ({ row, statement, index })))
    .filter(({ statement }) => statement.is_claim)
    .sort((a, b) => a.statement.support - b.statement.support);
  const body = createElement("tbody");
  const appendRows = () => {
    const added = claims.slice(body.rows.length).slice(0, SENTENCES_PER_PAGE).map(createSentenceRow);
    body.append(...added);
    moreButton.hidden = body.rows.length === claims.length;
    return added;
  };
  const onclick = () => appendRows()[0].querySelector("a").focus();
  const moreButton = createElement("button.link", { onclick }, "Show more");
  appendRows();
  const unsupportedCount = claims.filter(({ statement }) => isUnsupported(statement)).length;
  const headings = ["Support", "Sentence", "Reason", "Question"];
  return createElement("section.pane", {},
    createElement("h1", { tabindex: -1 }, "Riskiest sentences"),
    createNote(`${unsupportedCount.toLocaleString("en")} unsupported of `,
      `${formatCount(claims.length, "claim")} in ${formatCount(visibleRows.length, "record")}. `,
      "Support is the probability that the passages support a sentence."),
    claims.length > 0 && createElement("table", {},
      createElement("thead", {}, createElement("tr", {},
        headings.map((text) => createElement("th", { scope: "col" }, text)))),
      body),
    moreButton);
}

function showRiskiestSentences() {
  setChildren(main, sentenceTable ??= createSentenceTable());
}

function createOption(row) {
  const { entry, unsupportedCount, wrongMarkerCount } = row;
  const attributes = { id: row.fragment.slice(1) + "-option", role: "option", "aria-selected": "false" };
  return createElement("li", { ...attributes, onclick: () => { location.hash = row.fragment; } },
    createElement("div.ellipsis", { dir: "auto" }, truncateEnd(entry.question, 200)),
    createElement("div.option-labels", {},
      entry.risk !== null && createBadge("neutral", `risk ${formatScore(entry.risk)}`),
      unsupportedCount > 0 && createBadge("danger", `✗ ${unsupportedCount} unsupported`),
      wrongMarkerCount > 0 && createBadge("warning", formatCount(wrongMarkerCount, "wrong marker")),
      !entry.statements.length && createBadge("neutral", entry.is_too_long ? "too long" : "no response"),
      !entry.units.length && createBadge("neutral", "no passages"),
      createElement("bdi.identifier.ellipsis", {}, entry.id)));
}

function createSidebar() {
  const overviewLink = createElement("a.overview", { href: "#sentences" }, "Riskiest sentences");
  const search = createElement("input", {
    type: "search", placeholder: "Search text, ids and sources", "aria-label": "Search records",
  });
  const filter = createElement("select", { "aria-label": "Filter records" },
    Object.keys(FILTERS).map((name) => createElement("option", {}, name)));
  const count = createElement("p.note", { role: "status" });
  const list = createElement("ul", { role: "listbox", "aria-label": "Records", tabindex: 0 });
  const element = createElement("nav", { "aria-label": "Records" },
    createElement("div.controls", {},
      createElement("p.title.ellipsis", {}, document.title), overviewLink, search, filter, count),
    list);
  return { element, overviewLink, search, filter, count, list };
}

function filterRows({ search, filter, count, list }) {
  const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  visibleRows = rows.filter((row) =>
    FILTERS[filter.value](row) && terms.every((term) => getSearchText(row).includes(term)));
  sentenceTable = null;
  setChildren(list, visibleRows.map((row) => row.option ??= createOption(row)));
  const order = rows[0].entry.risk === null ? "in file order" : "by descending risk";
  count.textContent = `${visibleRows.length.toLocaleString("en")} of ${formatCount(rows.length, "record")}, ${order}`;
}

function markSelection({ overviewLink, list }) {
  overviewLink.ariaCurrent = selectedRow ? null : "page";
  if (selectedRow?.option.isConnected) list.setAttribute("aria-activedescendant", selectedRow.option.id);
  else list.removeAttribute("aria-activedescendant");
}

function focusView() {
  if (lastFollowedLink?.isConnected) lastFollowedLink.focus();
  else (main.querySelector("[aria-pressed=true]") ?? main.querySelector("h1")).focus();
}

/** Show the view that the URL fragment names. */
function showFragment(sidebar, fragment) {
  const [, recordNumber, sentenceNumber] = fragment.match(/^#record-(\d+)(?:-sentence-(\d+))?$/) ?? [];
  if (selectedRow) selectedRow.option.ariaSelected = false;
  const row = selectedRow = rows[recordNumber - 1] ?? null;
  markSelection(sidebar);
  main.scrollTop = 0;
  if (!row) return showRiskiestSentences();
  row.option.ariaSelected = true;
  row.option.scrollIntoView({ block: "nearest" });
  const onSelect = (index) => history.replaceState(null, "", getSentenceFragment(row, index));
  showRecord(main, row.entry, sentenceNumber && sentenceNumber - 1, onSelect);
}

function startNavigation() {
  const sidebar = createSidebar(), { list, search, filter } = sidebar;
  const defaultFragment = rows.some((row) => row.unsupportedCount) ? "#sentences" : rows[0].fragment;
  const showLocation = () => showFragment(sidebar, location.hash || defaultFragment);
  search.oninput = filter.onchange = () => {
    filterRows(sidebar);
    markSelection(sidebar);
    if (!selectedRow) showRiskiestSentences();
  };
  list.onkeydown = (event) => {
    if (event.key === "Enter") return focusView();
    const row = visibleRows[getTargetIndex(event, visibleRows.indexOf(selectedRow), visibleRows.length)];
    if (!row) return;
    showFragment(sidebar, row.fragment);
    history.replaceState(null, "", row.fragment);
  };
  window.onhashchange = () => {
    showLocation();
    main.scrollIntoView(); // On a narrow screen it is below the list.
    if (document.activeElement !== list) focusView();
  };
  window.onkeydown = (event) => {
    if (event.key !== "/" || event.target === search) return;
    event.preventDefault();
    search.focus();
  };
  main.before(sidebar.element);
  filterRows(sidebar);
  showLocation();
}

if (rows.length > 1) startNavigation();
else if (rows.length) showRecord(main, rows[0].entry);
else if (main) setChildren(main, createElement("div.pane", {}, createNote("There are no records.")));
