// The evidence pane: the passages of the selected statement, or of the whole response.

const CONTEXT_LENGTH = 140;
const CONTEXT_LINE_COUNT = 3;
const PREVIEW_LENGTH = 320;
// A passage is shortened only if that hides at least this many characters.
const MIN_HIDDEN_LENGTH = 60;

/** Return the start of `text`, cut at a space if one is near `length`. */
function truncateEnd(text, length) {
  if (text.length < length + MIN_HIDDEN_LENGTH) return text;
  return `${text.slice(0, length).replace(/\s\S{0,20}$|[\ud800-\udbff]$/, "")} …`;
}

/** Return the last lines of `text`, up to about `length` characters. */
function truncateStart(text, length) {
  let end = text.split("\n").slice(-CONTEXT_LINE_COUNT).join("\n");
  if (end.length >= length + MIN_HIDDEN_LENGTH) {
    end = end.slice(-length).replace(/^\S{0,20}\s|^[\udc00-\udfff]/, "");
  }
  return end === text ? text : `… ${end}`;
}

/** Scraped passages often have long runs of blank lines, which would fill the pane. */
function removeBlankLines(text) {
  return text.replace(/\s+/g, (run) => (run.includes("\n") ? "\n" : run));
}

/** Return the passage's text around its highlighted quote, with a button if any of it is hidden. */
function createPassageText(text, citation) {
  let fullParts = [text], shortParts = [truncateEnd(removeBlankLines(text).trim(), PREVIEW_LENGTH)];
  if (citation) {
    const slice = createSlicer(text);
    const [before, after] = [slice(0, citation.start), slice(citation.end)];
    const quote = createElement("mark", {}, slice(citation.start, citation.end));
    fullParts = [before, quote, after];
    shortParts = [
      truncateStart(removeBlankLines(before).trimStart(), CONTEXT_LENGTH),
      quote,
      truncateEnd(removeBlankLines(after).trimEnd(), CONTEXT_LENGTH),
    ];
  }
  const paragraph = createText("p", shortParts);
  if (removeBlankLines(paragraph.textContent) === removeBlankLines(text).trim()) return paragraph;
  const toggleText = () => {
    const isExpanded = button.ariaExpanded !== "true";
    button.ariaExpanded = isExpanded;
    button.textContent = isExpanded ? "Show less" : "Show the whole passage";
    setChildren(paragraph, isExpanded ? fullParts : shortParts);
  };
  const attributes = { "aria-expanded": "false", onclick: toggleText };
  const button = createElement("button.link", attributes, "Show the whole passage");
  return [paragraph, button];
}

function createScore(score, interval) {
  const bar = createElement("span.bar", { "aria-hidden": "true" });
  bar.style.setProperty("--value", Math.max(score, 0));
  const range = interval && ` (${interval.map(formatScore).join(" to ")})`;
  return createElement("span.score", {}, bar, `score ${formatScore(score)}`, range);
}

/** Create the card of unit `index`. `statement` is null for the whole response. */
function createPassage(entry, statement, index) {
  const unit = entry.units[index], { scores, intervals } = statement ?? entry;
  const citation = statement?.citations.find((each) => each.unit_index === index);
  const markers = (statement?.markers ?? []).filter((marker) => marker.unit_index === index);
  const header = createElement("div.passage-header", {},
    createElement("h3", {}, `Passage ${index}`),
    unit.id !== null && createElement("bdi.identifier", {}, unit.id),
    markers.map(({ number, is_wrong: isWrong }) =>
      createBadge(isWrong ? "warning" : "neutral", `${isWrong ? "wrong " : ""}marker [${number}]`)),
    !entry.sufficient.includes(index) && createBadge("neutral", "can be dropped"),
    createScore(scores[index], intervals?.[index]));
  return createElement("div.passage", { "data-index": index }, header,
    unit.source && createText("p.note", unit.source),
    createPassageText(unit.text, citation));
}

/** Citations of one group are alternatives, and all groups are needed jointly. */
function createCitationGroups(entry, statement) {
  const groups = [...Map.groupBy(statement.citations, (citation) => citation.group).values()];
  return groups.map((citations, index) => {
    const labels = [
      groups.length > 1 && `Needed jointly: part ${index + 1} of ${groups.length}`,
      citations.length > 1 && `Alternatives: these ${citations.length} can replace each other`,
    ];
    const label = labels.filter(Boolean).join(" · ");
    const passages = citations.map((each) => createPassage(entry, statement, each.unit_index));
    if (!label) return passages;
    return createElement("div.group", { role: "group", "aria-label": label },
      createElement("p.group-label", { "aria-hidden": "true" }, label), passages);
  });
}

function createVerdict(statement) {
  if (!statement.is_claim) {
    return createElement("p.verdict", {}, createElement("strong", {}, "Not a claim"),
      " It needs no support.");
  }
  const [kind, label] = isUnsupported(statement)
    ? ["danger", "✗ Unsupported"] : ["success", "✓ Supported"];
  return createElement(`p.verdict.${kind}`, {},
    createElement("strong", {}, label), ` probability of support ${formatScore(statement.support)}`,
    isUnsupported(statement) && createText("span.reason", statement.reason));
}

function createMarkerVerdict(marker) {
  const problem = marker.unit_index === null
    ? "There is no such passage."
    : `It points at passage ${marker.unit_index}, which is not a source of this sentence.`;
  return createElement("p.verdict.warning", {},
    createElement("strong", {}, `Wrong marker [${marker.number}]`), ` ${problem}`);
}

function createVerdicts(statement) {
  return [createVerdict(statement), getWrongMarkers(statement).map(createMarkerVerdict)];
}

/** Return the cited passages and then the others, by descending score. */
function createPassages(entry, statement) {
  if (!entry.units.length) return createNote("This record has no passages.");
  const { scores } = statement ?? entry;
  const indices = [...scores.keys()].sort((a, b) => scores[b] - scores[a]);
  const createCards = (list) => list.map((index) => createPassage(entry, statement, index));
  if (!statement) return createCards(indices);
  const cited = new Set(statement.citations.map((citation) => citation.unit_index));
  const marked = new Set(statement.markers.map((marker) => marker.unit_index));
  const uncited = indices.filter((index) => !cited.has(index));
  const others = uncited.filter((index) => !marked.has(index));
  return [
    cited.size ? createCitationGroups(entry, statement) : createNote("No passage is cited for it."),
    uncited.length > others.length && [
      createElement("p.group-label", {}, "Not cited, but named by a marker"),
      createCards(uncited.filter((index) => marked.has(index))),
    ],
    others.length > 0 && createDisclosure(formatCount(others.length, "other passage"),
      () => createCards(others), !cited.size && statement.is_claim),
  ];
}
