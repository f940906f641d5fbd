// DOM helpers. Data only ever becomes a text node or a property, so it is never parsed as markup.

const getElement = (id) => document.getElementById(id);

/**
 * Create an element from "tag.class", as in `el("a.note", { href }, "Text")`.
 * A plain object sets properties. Children that are null or false are skipped.
 */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  setChildren(element, children);
  return element;
}

function setChildren(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child);
  }
}

/** Create a `details` element whose content is rendered when it is first opened. */
function createDisclosure(summary, renderContent, isOpen = false) {
  const details = el("details", { open: isOpen }, el("summary", summary));
  const render = () => details.append(el("div", renderContent()));
  if (isOpen) render();
  else details.addEventListener("toggle", render, { once: true });
  return details;
}

const createButton = (label, onclick) => el("button", { type: "button", onclick }, label);

/** Enable or disable a button. Unlike `disabled`, `aria-disabled` keeps the keyboard focus. */
function setEnabled(id, isEnabled) {
  getElement(id).ariaDisabled = String(!isEnabled);
}

/** Replace a select's options with [value, label] pairs. */
function setOptions(id, options, selectedValue) {
  const select = getElement(id);
  setChildren(
    select,
    options.map(([value, label]) => new Option(label, value)),
  );
  select.value = selectedValue;
}

function downloadFile(name, type, chunks) {
  el("a", { href: URL.createObjectURL(new Blob(chunks, { type })), download: name }).click();
}

const formatNumber = (number) => number.toLocaleString("en-US");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
/** Format a Unix time as the value of a `datetime-local` input, in UTC. */
const formatIsoMinute = (time) => new Date(time * 1000).toISOString().slice(0, 16);
const formatTime = (time) => `${formatIsoMinute(time).replace("T", " ")} UTC`;
