// The motion and latency charts, which share one time axis.

const MAX_MARKER_COUNT = 150;  // Longer series are drawn as lines without markers.
const MIN_Y_RANGE = 5;  // In the chart's unit, such as mm. It keeps noise from filling the chart of a static fetus.
const FOREGROUND_COLOUR = "#8b949e";  // Legible both on the dark page and on paper.

const getChartElements = () => [...getElement("charts").children];

/** Return the Plotly layout of one chart (see charts.py). Its x axis is zoomable only if `xRange` is given. */
function createChartLayout({ title, quantity, unit, lines, isLog, hasLegend = true }, { xTitle, xSuffix }, xRange) {
  const createAxis = (text) => ({
    title: { text, standoff: 4 }, gridcolor: `${FOREGROUND_COLOUR}40`, zeroline: false, automargin: true,
  });
  const values = [0, ...lines.flatMap(({ y }) => y)];
  const yMin = values.reduce((a, b) => Math.min(a, b), 0);
  const yMax = values.reduce((a, b) => Math.max(a, b), yMin + MIN_Y_RANGE);
  const yScale = isLog
    ? { type: "log", range: [0, Math.log10(yMax) + 0.2], dtick: 1, tickformat: "d" }
    : { range: [yMin - 0.04 * (yMax - yMin), yMax + 0.08 * (yMax - yMin)] };
  return {
    title: { text: title, x: 0, xref: "paper", y: 1, yref: "paper", yanchor: "bottom", pad: { b: 6 }, font: { size: 14 } },
    xaxis: { ...createAxis(xTitle), ticksuffix: xSuffix, range: xRange && [...xRange], fixedrange: !xRange },
    yaxis: { ...createAxis(`${quantity}, ${unit}`), ...yScale, fixedrange: true },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    showlegend: hasLegend,
    hovermode: "x",
    paper_bgcolor: "transparent",
    plot_bgcolor: `${FOREGROUND_COLOUR}14`,
    font: { color: FOREGROUND_COLOUR, size: 13 },
    margin: { l: 60, r: 8, t: 28, b: 40 },
  };
}

/** Return the Plotly traces of `chart`, one of the charts of `chartData`. */
function createChartTraces({ lines, unit }, { x, volumeIndices }) {
  const modes = { measured: x.length > MAX_MARKER_COUNT ? "lines" : "lines+markers", limit: "lines", crosses: "markers" };
  return lines.map(({ name, colour, y, style }) => ({
    name, x, y,
    customdata: volumeIndices,
    hovertemplate: `%{y:.1f} ${unit} in volume %{customdata}`,
    mode: modes[style],
    marker: style === "crosses" ? { size: 9, symbol: "x", color: colour } : { size: 4 },
    line: { color: colour, width: 1.5 },
  }));
}

/** Draw `chart` of `chartData` in `container`, with the Plotly layout properties `overrides`. */
function drawChart(container, chart, chartData, xRange, overrides) {
  const layout = { ...createChartLayout(chart, chartData, xRange), ...overrides };
  const config = { displayModeBar: false, doubleClick: "autosize", showTips: false };
  Plotly.react(container, createChartTraces(chart, chartData), layout, config);
}

/**
 * Draw the charts of `chartData`, which may be undefined, each with the Plotly `shapes`.
 * `xRange` is the initial range of a zoomable x axis. `onCreate` is called with each new chart element.
 */
function drawCharts(chartData, shapes = [], xRange = undefined, onCreate = undefined) {
  const charts = chartData?.charts ?? [];
  for (const container of getChartElements().slice(charts.length)) {
    plotResizeObserver.unobserve(container);
    Plotly.purge(container);
    container.remove();
  }
  // All containers are added first, because their number determines their size.
  const newContainers = charts.slice(getChartElements().length).map(() => createHtmlElement("div", {}));
  getElement("charts").append(...newContainers);
  getChartElements().forEach((container, index) => {
    drawChart(container, charts[index], chartData, xRange, { shapes, ...getSize(container) });
  });
  for (const container of newContainers) {
    plotResizeObserver.observe(container);
    onCreate?.(container);
  }
}
