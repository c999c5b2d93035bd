// Element helpers. Strings become text nodes, so no text of a record is ever parsed as markup.

/** Create an element from "tag.class.class". Null and false attributes and children are omitted. */
function createElement(selector, attributes = {}, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = document.createElement(tag);
  if (classNames.length) element.className = classNames.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (isPresent(value)) element.setAttribute(name, value);
  }
  return setChildren(element, ...children);
}

function isPresent(value) {
  return value != null && value !== false;
}

function setChildren(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (isPresent(child)) element.append(child);
  return element;
}

/** Create an element for a record's text, whose direction follows its content. */
function createText(selector, ...children) {
  return createElement(`${selector}.text`, { dir: "auto" }, ...children);
}

function createNote(...children) {
  return createElement("p.note", {}, ...children);
}

function createBadge(kind, ...children) {
  return createElement(`span.badge.${kind}`, {}, ...children);
}

/** Create a collapsible section whose content is built when it is first opened. */
function createDisclosure(summary, createContent, isOpen = false) {
  const content = createElement("div");
  const fillContent = () => content.hasChildNodes() || setChildren(content, createContent());
  if (isOpen) fillContent();
  const attributes = { open: isOpen && "", ontoggle: fillContent };
  return createElement("details", attributes, createElement("summary", {}, summary), content);
}

/** Return a slice function for Python's offsets, which count code points and not UTF-16 units. */
function createSlicer(text) {
  const codePoints = Array.from(text);
  return (start, end) => codePoints.slice(start, end).join("");
}

function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function formatScore(value) {
  return value.toFixed(2).replace("-0.00", "0.00");
}

/** Return the index that an arrow, Home or End key moves to, or null for any other key. */
function getTargetIndex(event, index, count) {
  const next = index + 1, previous = index - 1;
  const [left, right] = event.target.matches(":dir(rtl)") ? [next, previous] : [previous, next];
  const targets = {
    ArrowDown: next, ArrowRight: right, ArrowUp: previous, ArrowLeft: left, Home: 0, End: count,
  };
  const hasModifier = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  if (hasModifier || !count || !(event.key in targets)) return null;
  event.preventDefault();
  return Math.max(0, Math.min(count - 1, targets[event.key]));
}

function isUnsupported(statement) {
  return statement.reason !== null;
}

function getWrongMarkers(statement) {
  return statement.markers.filter((marker) => marker.is_wrong);
}
