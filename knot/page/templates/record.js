// One record: its question, its response with selectable statements, and the evidence pane.

function createHistory(turns) {
  return createDisclosure(formatCount(turns.length, "earlier turn"), () =>
    createElement("dl.history", {}, turns.map(({ role, text }) =>
      [createElement("dt", {}, role), createText("dd", text)])));
}

/** Return the statement's text with its wrong markers flagged, and a badge if it is unsupported. */
function createStatementContent(statement, slice) {
  const parts = [];
  let offset = statement.start;
  for (const marker of getWrongMarkers(statement)) {
    if (marker.start < offset) continue; // "[1, 2]" is one span with two numbers.
    const end = Math.min(marker.end, statement.end);
    parts.push(slice(offset, marker.start), createElement("span.marker", {}, slice(marker.start, end)));
    offset = end;
  }
  return [parts, slice(offset, statement.end)];
}

function createStatementButton(statement, slice) {
  const flags = [
    isUnsupported(statement) && `Unsupported, support ${formatScore(statement.support)}: ${statement.reason}`,
    ...getWrongMarkers(statement).map((marker) => `Wrong marker [${marker.number}]`),
  ];
  // A <button> cannot wrap across lines. CSS draws the flag, so that copied text omits it.
  return createElement(`span.statement${isUnsupported(statement) ? ".unsupported" : ""}`, {
    role: "button",
    tabindex: 0,
    "aria-controls": "evidence",
    title: flags.filter(Boolean).join("\n") || null,
  }, createStatementContent(statement, slice));
}

/** Return the response as it was logged. A span that overlaps an earlier one is listed below it. */
function createResponse(entry, buttons, slice) {
  const { statements } = entry, parts = [], overlapping = [];
  let offset = 0;
  for (const index of [...statements.keys()].sort((a, b) => statements[a].start - statements[b].start)) {
    if (statements[index].start < offset) {
      overlapping.push(createText("li", buttons[index]));
    } else {
      parts.push(slice(offset, statements[index].start), buttons[index]);
      offset = statements[index].end;
    }
  }
  return [
    createText("p.response", parts, slice(offset)),
    overlapping.length > 0 && [
      createElement("h2", {}, "Overlapping spans"), createElement("ul", {}, overlapping),
    ],
  ];
}

function describeStatements(entry) {
  if (entry.statements.length) return "Select a sentence, by click or arrow keys, to see its passages.";
  if (entry.is_too_long) return "This response is past the word limit, so its sentences are not checked.";
  return entry.response.trim() ? "This response has no statement." : "This record has no response.";
}

/** List each unsupported statement with its reason, so that none needs a selection to be read. */
function createUnsupportedList(entry, selectStatement) {
  const items = entry.statements.flatMap((statement, index) => isUnsupported(statement)
    ? createElement("li", {},
      createBadge("danger", `✗ support ${formatScore(statement.support)}`),
      createElement("button.link", { onclick: () => selectStatement(index) }, `Sentence ${index + 1}`),
      createText("span", statement.reason))
    : []);
  return items.length > 0 && [
    createElement("h2", {}, "Unsupported"), createElement("ul.findings", {}, items),
  ];
}

function createPruningSummary({ units, sufficient, pruning_risk: risk }, onShowPassages) {
  const droppedCount = units.length - sufficient.length;
  const chips = units.map((unit, index) => {
    const action = sufficient.includes(index) ? "keep" : "drop";
    return createElement(`li.${action}`, { title: unit.id },
      createElement("span.visually-hidden", {}, `${action} passage `), index);
  });
  const summary = droppedCount
    ? `${droppedCount} of ${formatCount(units.length, "passage")} can be dropped, `
      + `at a predicted risk of ${formatScore(risk)}. `
    : "No passage can be dropped. ";
  return [
    createElement("h2", {}, "Pruning"),
    createElement("ul.chips", {}, chips),
    createNote(summary, createElement("button.link", { onclick: onShowPassages }, "Show all passages")),
  ];
}

/** Return the index of the least supported statement if any is unsupported, else of the first claim. */
function findDefaultStatement(statements) {
  const unsupported = statements.filter(isUnsupported).sort((a, b) => a.support - b.support);
  return statements.indexOf(unsupported[0] ?? statements.find((each) => each.is_claim) ?? statements[0]);
}

function createRecordHeader(entry) {
  const labels = [
    entry.id !== null && createElement("span.identifier", {}, "record ", createElement("bdi", {}, entry.id)),
    entry.risk !== null && createBadge("neutral", `risk ${formatScore(entry.risk)}`),
  ].filter(Boolean);
  return [
    labels.length > 0 && createElement("p.labels", {}, labels),
    entry.turns.length > 0 && createHistory(entry.turns),
    createElement("h1.text", { dir: "auto", tabindex: -1 }, entry.question),
  ];
}

function bindStatementButtons(buttons, selectStatement) {
  buttons.forEach((button, index) => {
    button.onclick = () => selectStatement(index);
    button.onkeydown = (event) => {
      if (event.key === "Escape") return selectStatement(-1);
      const isActivation = event.key === "Enter" || event.key === " ";
      if (isActivation) event.preventDefault();
      const target = isActivation ? index : getTargetIndex(event, index, buttons.length);
      if (target === null) return;
      selectStatement(target);
      buttons[target].focus();
    };
  });
}

/**
 * Show `entry` in `container`.
 * A `statementIndex` of -1 is the whole response. `onSelect` receives each later selection.
 */
function showRecord(container, entry, statementIndex, onSelect) {
  const slice = createSlicer(entry.response);
  const buttons = entry.statements.map((statement) => createStatementButton(statement, slice));
  const verdicts = createElement("div", { role: "status" }), passages = createElement("div");
  const attributes = { id: "evidence", "aria-label": "Evidence", tabindex: 0 };
  const evidence = createElement("section.pane", attributes, verdicts, passages);

  function showEvidence(index) {
    const statement = entry.statements[index] ?? null;
    buttons.forEach((button, each) => { button.ariaPressed = each === index; });
    const heading = statement ? `Sentence ${index + 1} of ${buttons.length}` : "All passages, by score";
    setChildren(verdicts, createElement("h2", {}, heading), statement && createVerdicts(statement));
    setChildren(passages, createPassages(entry, statement));
    evidence.scrollTop = 0;
  }
  function selectStatement(index) {
    showEvidence(index);
    buttons[index]?.scrollIntoView({ block: "nearest" });
    onSelect?.(index);
  }

  bindStatementButtons(buttons, selectStatement);
  const answer = createElement("section.pane", { "aria-label": "Question and response" },
    createRecordHeader(entry),
    createElement("h2", {}, "Response"),
    entry.response !== "" && createResponse(entry, buttons, slice),
    createNote(describeStatements(entry)),
    createUnsupportedList(entry, selectStatement),
    Object.entries(entry.other_responses).map(([label, text]) =>
      [createElement("h2", {}, label), createText("p", text)]),
    entry.units.length > 0 && createPruningSummary(entry, () => selectStatement(-1)));
  setChildren(container, createElement("div.record", {}, answer, evidence));
  showEvidence(statementIndex ?? findDefaultStatement(entry.statements));
}
