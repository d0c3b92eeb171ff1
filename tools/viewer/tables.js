// The tables of a report (see report_tables.py).

/** Return a heading cell with `label`. A click puts the `lines` of `body` in ascending order of their `keys`. */
function createSortableHeading(label, keys, lines, body) {
  const heading = createHtmlElement("th", {});
  const onclick = () => {
    for (const sibling of heading.parentElement.children) sibling.ariaSort = sibling === heading ? "other" : null;
    body.append(...[...keys.keys()].sort((a, b) => keys[a] - keys[b]).map((index) => lines[index]));
  };
  heading.append(createHtmlElement("button", { onclick, title: `Sort by ${label}` }, label));
  return heading;
}

/**
 * Return a table with its note. A line whose `alarmRows` flag is set is highlighted, and a column that has `sortKeys`
 * is sortable. With `targetRows`, a click on a line calls `onSelect` with that line's value.
 */
function createTable({ caption, columns, rows, note, targetRows, sortKeys, alarmRows }, onSelect) {
  const lines = rows.map((cells, index) => {
    const className = alarmRows?.[index] ? "alarm" : "";
    const line = createHtmlElement("tr", { className }, ...cells.map((cell) => createHtmlElement("td", {}, cell)));
    if (!targetRows) return line;
    const onclick = () => onSelect(targetRows[index]);
    return Object.assign(line, { tabIndex: 0, onclick, onkeydown: ({ key }) => key === "Enter" && onclick() });
  });
  const body = createHtmlElement("tbody", {}, ...lines);
  const headings = columns.map((label, column) => {
    const keys = sortKeys?.map((rowKeys) => rowKeys[column]);
    const isSortable = typeof keys?.[0] === "number";
    return isSortable ? createSortableHeading(label, keys, lines, body) : createHtmlElement("th", {}, label);
  });
  const head = createHtmlElement("thead", {}, createHtmlElement("tr", {}, ...headings));
  const table = createHtmlElement("table", {}, createHtmlElement("caption", {}, caption), head, body);
  return createHtmlElement("div", {}, table, createHtmlElement("p", {}, note));
}
