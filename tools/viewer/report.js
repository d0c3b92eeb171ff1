// The report: a slider over all volumes, zoomable charts, and the tables of each series.

const PRINTED_CHART_SIZE = { width: 700, height: 130 };  // In pixels; matches the print rules of page.css.
const DOUBLE_CLICK_INTERVAL_MS = 300;  // Plotly's limit for the second click of a double click.
const STEP_BY_KEY = { ArrowLeft: -1, ArrowRight: 1 };

const slider = getElement("slider");
// For each slider position: a series, and a row of that series' pose table.
const entries = pageData.series.flatMap((series) => series.scenes.map((_, row) => ({ series, row })));
const fixedHeightElements = [document.querySelector("header"), getElement("view")];
let zoom = {};  // The charted `series`, and the visible `range` of its x axis.
let clickTimer = null;

/** Return half of the mean x interval between two volumes. */
const computeHalfInterval = ({ x }) => (x.length > 1 ? (x.at(-1) - x[0]) / (x.length - 1) / 2 : 0.5);

/** Return the x range that includes every volume of `chartData`. */
function computeFullRange(chartData) {
  const margin = computeHalfInterval(chartData);
  return [chartData.x[0] - margin, chartData.x.at(-1) + margin];
}

/** Return the Plotly shapes that highlight the events of `series`, and a cursor at `row`. */
function createTimelineShapes({ chartData, highlights }, row) {
  const { x } = chartData;
  const fullHeight = { yref: "paper", y0: 0, y1: 1 };
  const rectangles = highlights.map(([firstRow, lastRow, colourName]) => {
    // A motion-free period is a run of intervals between volumes. A fault applies to the volumes, so it is padded.
    const padding = colourName === "usable" ? 0 : computeHalfInterval(chartData);
    const style = { fillcolor: getColour(colourName), opacity: 0.2, line: { width: 0 }, layer: "below" };
    return { ...fullHeight, ...style, type: "rect", x0: x[firstRow] - padding, x1: x[lastRow] + padding };
  });
  const cursor = { ...fullHeight, type: "line", x0: x[row], x1: x[row], line: { color: FOREGROUND_COLOUR, width: 2 } };
  return [...rectangles, cursor];
}

/** Draw the charts of `series` with a cursor at `row`, panning to the cursor if necessary. */
function drawTimeline({ series, row }) {
  const { chartData } = series;
  const { x } = chartData;
  if (zoom.series !== series) zoom = { series, range: computeFullRange(chartData) };
  const [start, end] = zoom.range;
  if (x[row] < start || x[row] > end) zoom.range = [x[row] - (end - start) / 2, x[row] + (end - start) / 2];
  drawCharts(chartData, createTimelineShapes(series, row), zoom.range, addChartListeners);
}

/** Make a click on `chart` show that volume, and make its zoom apply to all charts. */
function addChartListeners(chart) {
  // Plotly also reports the first click of a double click, so a click takes effect only if no second one follows.
  chart.on("plotly_click", ({ points, event }) => {
    clearTimeout(clickTimer);
    if (event.detail > 1) return;
    clickTimer = setTimeout(showRow, DOUBLE_CLICK_INTERVAL_MS, zoom.series, points[0].pointIndex);
  });
  chart.on("plotly_doubleclick", () => clearTimeout(clickTimer));
  chart.addEventListener("pointerdown", () => clearTimeout(clickTimer));
  chart.on("plotly_relayout", (change) => synchronizeZoom(chart, change));
}

/** Apply a zoom or a zoom reset of `chart` to all charts. `change` is Plotly's relayout event. */
function synchronizeZoom(chart, change) {
  if (!("xaxis.range[0]" in change || "xaxis.autorange" in change)) return;
  zoom.range = change["xaxis.autorange"] ? computeFullRange(zoom.series.chartData) : [...chart.layout.xaxis.range];
  for (const target of getChartElements()) Plotly.relayout(target, { "xaxis.range": [...zoom.range] });
}

/** Return the decoded scene in `row` of `series`. */
function loadScene({ series, row }) {
  const storedScene = series.scenes[row];
  return decodeScene(storedScene.blockId ? parseDataBlock(storedScene.blockId) : storedScene);
}

/** Show the volume at the slider position `entryIndex`. */
async function showEntry(entryIndex) {
  slider.value = entryIndex;
  const entry = entries[entryIndex];
  const decodedScene = await loadScene(entry);
  if (entryIndex !== slider.valueAsNumber) return;  // Another volume was requested while this one was being decoded.
  const { header } = decodedScene.scene;
  showHeader(header);
  setSliceSeverity(getSliceSeverity(header));
  const hasPose = entry.series.scenes[entry.row].blockId;
  drawScene(decodedScene, entry.series, hasPose ? "The input has no image of this volume." : "This volume has no pose.");
  // These elements never shrink, so that a volume with less content does not move the charts.
  for (const element of fixedHeightElements) element.style.minHeight = `${element.getBoundingClientRect().height}px`;
  drawTimeline(entry);
}

/** Show the volume in `row` of `series`. */
const showRow = (series, row) => showEntry(entries.findIndex((entry) => entry.series === series && entry.row === row));

/** Step to the previous or the next volume for an arrow key, whichever element has the focus. */
function handleKeyDown(event) {
  const step = STEP_BY_KEY[event.key];
  if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (entries[slider.valueAsNumber + step]) showEntry(slider.valueAsNumber + step);
}

/** Fill the element `printed` of `series` with the displayed volume if it is of that series, or else the default one. */
function drawPrintedSeries(series, printed, defaultScene) {
  const current = entries[slider.valueAsNumber];
  const [decodedScene, row] = current.series === series ? [displayed, current.row] : [defaultScene, series.defaultRow];
  const { header: [state, , detail], index } = decodedScene.scene;
  const { chartData } = series;
  const containers = chartData.charts.map(() => createHtmlElement("div", {}));
  printed.replaceChildren(
    createHtmlElement("p", {}, [`Volume ${index}: ${state}`, detail].filter(Boolean).join("; ")),
    createHtmlElement("div", { className: "planes" }, ...createSceneFigures(decodedScene)),
    createHtmlElement("div", { className: "charts" }, ...containers),
  );
  const overrides = { shapes: createTimelineShapes(series, row), ...PRINTED_CHART_SIZE };
  chartData.charts.forEach((chart, index) => {
    drawChart(containers[index], chart, chartData, computeFullRange(chartData), overrides);
  });
}

/** Add the tables of `series` to the page, and an element that shows its planes and charts on paper. */
async function appendSeries(series) {
  const showLinkedRow = (row) => {
    showRow(series, row);
    scrollTo(0, 0);
  };
  const tables = series.tables.map((table) => createTable(table, showLinkedRow));
  const printed = createHtmlElement("div", { className: "printed" });
  const title = createHtmlElement("h2", {}, series.title);
  getElement("tables").append(createHtmlElement("section", {}, title, printed, ...tables));
  // A `beforeprint` listener cannot wait, so the image is decoded in advance.
  const defaultScene = await loadScene({ series, row: series.defaultRow });
  addEventListener("beforeprint", () => drawPrintedSeries(series, printed, defaultScene));
  addEventListener("afterprint", () => printed.replaceChildren());
}

if (pageData.daemonTable) getElement("daemon-counts").append(createTable(pageData.daemonTable));
slider.max = entries.length - 1;
slider.hidden = entries.length === 1;
slider.oninput = () => showEntry(slider.valueAsNumber);
addEventListener("keydown", handleKeyDown);
addEventListener("resize", () => fixedHeightElements.forEach((element) => element.style.removeProperty("min-height")));
const firstSeries = pageData.series.find((series) => series.scenes[series.defaultRow].blockId);
const pageLoaded = Promise.all([showRow(firstSeries, firstSeries.defaultRow), ...pageData.series.map(appendSeries)]);
