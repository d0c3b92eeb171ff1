// DOM helpers for the monitor and the report.
// User-supplied text is written only to text nodes. None is passed to Plotly, which parses its labels as markup.

const getElement = (id) => document.getElementById(id);

/** Parse the JSON in the script element `id`. */
const parseDataBlock = (id) => JSON.parse(getElement(id).textContent);

/** The data that all scenes share: keypoint descriptions, bones and mesh segments. A report adds `series`. */
const pageData = parseDataBlock("page-data");

/** Return the colour of the CSS variable `name`, such as "usable". */
const getColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** Return the size of an element in pixels, as Plotly layout properties. */
const getSize = ({ clientWidth, clientHeight }) => ({ width: clientWidth, height: clientHeight });

/** Create the HTML element `tag` with DOM `properties` and `children`. */
function createHtmlElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Create the SVG element `tag` with `attributes` and `children`. */
function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Decode the base64 string `text` to a Uint8Array. */
function decodeBase64(text) {
  return Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
}

/** Show a header, which is an array in the order of `Header` in header.py. */
function showHeader([state, severity, detail, items = []]) {
  getElement("state").textContent = state;
  getElement("detail").textContent = detail ?? "";
  getElement("status-items").replaceChildren(
    ...items.map(([text, isAlarm]) => createHtmlElement("li", { className: isAlarm ? "alarm" : "" }, text)),
  );
  document.body.dataset.severity = severity;
}
