// The 3D view: the body's surface mesh and the outlines of some prescribed slices.

const VIEW_HALF_WIDTH_MM = 260;
const CAMERA_DISTANCE = 0.92;  // In Plotly's normalized scene units.
const ESTIMATED_OPACITY = 0.16;
const ESTIMATED_COLOUR = "#8b949e";
const VERTEX_UNITS_PER_MM = 10;

// The first pose of each fetus fixes the axis ranges, so that later motion is visible against them.
let initialView = null;
let sliceColourName = null;  // The CSS colour variable of the slices, or null if they are hidden.

/** Return the current camera. Plotly copies it to the layout only on mouse release, not after a wheel or touch event. */
const getCamera = () => getElement("body")._fullLayout?.scene?._scene?.getCamera();

/** Return two Plotly traces for a posed mesh (see surface_mesh.py): its detected and its estimated segments. */
function createMeshTraces({ vertices, isSegmentDetected }) {
  const coordinates = new Int16Array(decodeBase64(vertices).buffer);
  const vertexCount = coordinates.length / 3;
  const [x, y, z] = [0, 1, 2].map((axis) => {
    const axisCoordinates = coordinates.subarray(axis * vertexCount, (axis + 1) * vertexCount);
    return Float32Array.from(axisCoordinates, (value) => value / VERTEX_UNITS_PER_MM);
  });

  const createTrace = (isDetected, style) => {
    const segments = pageData.segments.filter((_, index) => isSegmentDetected[index] === isDetected);
    const [i, j, k] = [0, 1, 2].map((corner) => segments.flatMap(({ faces }) => faces[corner]));
    const vertexcolor = Array(vertexCount).fill(ESTIMATED_COLOUR);
    if (isDetected) {
      for (const { faces, colour } of segments) {
        for (const vertex of faces.flat()) vertexcolor[vertex] = colour;
      }
    }
    return {
      type: "mesh3d", x, y, z, i, j, k, vertexcolor,
      lighting: { ambient: 0.45, diffuse: 0.7, specular: 0.1 },
      lightposition: { x: 1e5, y: 1e5, z: 1e5 },
      visible: i.length > 0,
      ...style,
    };
  };
  return [
    createTrace(true, { name: "detected" }),
    createTrace(false, { name: "estimated", opacity: ESTIMATED_OPACITY }),
  ];
}

/** Return the Plotly trace of a scene's slice outlines. A null coordinate separates two outlines. */
function createSliceTrace({ sliceOutlinesMm }) {
  const [x, y, z] = [0, 1, 2].map((axis) =>
    sliceOutlinesMm.flatMap((corners) => [...corners.map((corner) => corner[axis]), null]));
  const color = getColour(sliceColourName ?? "neutral");
  return { type: "scatter3d", mode: "lines", x, y, z, line: { color, width: 3 }, visible: sliceColourName !== null };
}

/** Return the severity of the slices under a header. In phantom mode, its first item tells whether they are usable. */
const getSliceSeverity = ([, severity, , items]) => (severity === "phantom" && items[0][1] ? "error" : severity);

/**
 * Give the slices the colour of `severity`, or hide them if it is null, and return whether that changed.
 * The 3D view takes the colour at the next `drawBody`.
 */
function setSliceSeverity(severity) {
  const previousName = sliceColourName;
  sliceColourName = { ok: "usable", error: "unusable", idle: "neutral", phantom: "phantom" }[severity] ?? null;
  document.body.style.setProperty("--slices", sliceColourName ? getColour(sliceColourName) : "none");
  return sliceColourName !== previousName;
}

/** Draw the mesh of `scene`, or hide the 3D view if it has none. The camera is kept until `subjectId` changes. */
function drawBody(scene, subjectId) {
  const container = getElement("body");
  container.hidden = !scene?.mesh;
  if (!scene?.mesh) return;
  if (initialView?.subjectId !== subjectId) {
    Plotly.purge(container);
    initialView = { subjectId, ...scene.sagittalPlane };
  }
  const { up, normal, centreMm } = initialView;
  const createVector = ([x, y, z], scale = 1) => ({ x: scale * x, y: scale * y, z: scale * z });
  const [xaxis, yaxis, zaxis] = centreMm.map((coordinate) => ({
    visible: false,
    range: [coordinate - VIEW_HALF_WIDTH_MM, coordinate + VIEW_HALF_WIDTH_MM],
  }));
  const camera = getCamera() ?? { eye: createVector(normal, CAMERA_DISTANCE), up: createVector(up) };
  const layout = {
    scene: { xaxis, yaxis, zaxis, aspectmode: "cube", hovermode: false, dragmode: "orbit", camera },
    paper_bgcolor: "transparent",
    margin: { l: 0, r: 0, t: 0, b: 0 },
    showlegend: false,
    ...getSize(container),
  };
  Plotly.react(container, [createSliceTrace(scene), ...createMeshTraces(scene.mesh)], layout, { displayModeBar: false });
}

/** Resize the plot in `container` to fill it, unless it is hidden or not drawn yet. */
function resizePlot(container) {
  if (container.layout && container.clientWidth) Plotly.relayout(container, getSize(container));
}

// Resizes the 3D view and the charts. A relayout would otherwise restore the last camera that Plotly stored.
const plotResizeObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (target.layout?.scene) target.layout.scene.camera = getCamera() ?? target.layout.scene.camera;
    resizePlot(target);
  }
});
plotResizeObserver.observe(getElement("body"));
