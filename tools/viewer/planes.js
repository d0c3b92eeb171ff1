// Multiplanar reformatting: resample a scene's voxels on a plane, and overlay the keypoints near that plane.
// A plane has the unit vectors `right`, `up` and `normal` and the point `centreMm`, all in LPS.

const PIXEL_SIZE_MM = 1;
const MAX_SIDE_PIXELS = 240;
const STROKES_PER_PLANE_WIDTH = 150;  // A line is this many times narrower than its plane.

const computeDotProduct = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const interpolateLinear = (start, end, fraction) => start + fraction * (end - start);

/**
 * Decode a voxel atlas (see voxel_atlas.py), and return a function that samples it.
 * The function takes an LPS point in mm, and returns the trilinearly interpolated grey level, or 0 outside the atlas.
 */
async function createSampler({ webp, shape: [sizeI, sizeJ, sizeK], voxelFromLps }) {
  const bitmap = await createImageBitmap(new Blob([decodeBase64(webp)]));
  const context = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d", { willReadFrequently: true });
  context.drawImage(bitmap, 0, 0);
  const { data: rgba, width } = context.getImageData(0, 0, bitmap.width, bitmap.height);
  const tilesPerRow = width / sizeK;

  const getVoxel = (i, j, k) => {
    const row = Math.floor(i / tilesPerRow) * sizeJ + j;
    const column = (i % tilesPerRow) * sizeK + k;
    return rgba[4 * (row * width + column)];
  };

  return (pointMm) => {
    const [x, y, z] = voxelFromLps.map((row) => computeDotProduct(row, pointMm) + row[3]);
    if (x < 0 || y < 0 || z < 0 || x >= sizeI - 1 || y >= sizeJ - 1 || z >= sizeK - 1) return 0;
    const [i0, j0, k0] = [Math.floor(x), Math.floor(y), Math.floor(z)];
    const interpolateAlongK = (i, j) => interpolateLinear(getVoxel(i, j, k0), getVoxel(i, j, k0 + 1), z - k0);
    const interpolateAlongJ = (i) => interpolateLinear(interpolateAlongK(i, j0), interpolateAlongK(i, j0 + 1), y - j0);
    return interpolateLinear(interpolateAlongJ(i0), interpolateAlongJ(i0 + 1), x - i0);
  };
}

/** Return a square canvas with the grey levels that `sampleGreyLevel` gives on a plane. */
function renderPlane({ right, up, centreMm, widthMm }, sampleGreyLevel) {
  const sidePixels = Math.min(Math.round(widthMm / PIXEL_SIZE_MM), MAX_SIDE_PIXELS);
  const image = new ImageData(sidePixels, sidePixels);
  for (let pixel = 0; pixel < sidePixels * sidePixels; pixel++) {
    const xMm = ((pixel % sidePixels + 0.5) / sidePixels - 0.5) * widthMm;
    const yMm = (0.5 - (Math.floor(pixel / sidePixels) + 0.5) / sidePixels) * widthMm;
    const pointMm = centreMm.map((coordinate, axis) => coordinate + xMm * right[axis] + yMm * up[axis]);
    image.data.fill(sampleGreyLevel(pointMm), 4 * pixel, 4 * pixel + 3);
    image.data[4 * pixel + 3] = 255;
  }
  const canvas = createHtmlElement("canvas", { width: sidePixels, height: sidePixels });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** Return the SVG coordinates of the LPS point `pointMm` on a plane, and its distance from that plane, in mm. */
function projectPoint(pointMm, { right, up, normal, centreMm }) {
  const offsetMm = pointMm.map((coordinate, axis) => coordinate - centreMm[axis]);
  return {
    x: computeDotProduct(offsetMm, right),
    y: -computeDotProduct(offsetMm, up),
    distanceMm: Math.abs(computeDotProduct(offsetMm, normal)),
  };
}

/** Return an SVG polyline for the projection of each prescribed slice of `scene` on `plane`. */
function createSliceOutlines(plane, scene) {
  return scene.sliceOutlinesMm.map((cornersMm) => {
    const points = cornersMm.map((cornerMm) => projectPoint(cornerMm, plane)).map(({ x, y }) => `${x},${y}`);
    return createSvgElement("polyline", { class: "slice", points: points.join(" ") });
  });
}

/**
 * Return an SVG of the keypoints and `bones` of `scene` that lie within `plane.depthMm` of `plane`.
 * A click on a keypoint calls `onSelect` with its index.
 */
function createSkeletonOverlay(plane, scene, bones, onSelect) {
  const { widthMm, depthMm } = plane;
  const { keypointsMm = [], confidence } = scene;
  const strokeMm = widthMm / STROKES_PER_PLANE_WIDTH;

  const projections = keypointsMm.map((pointMm, index) => {
    const { x, y, distanceMm } = projectPoint(pointMm, plane);
    return { index, x, y, isInPlane: distanceMm < depthMm, isDetected: confidence[index] >= pageData.minConfidence };
  });

  const lines = bones.flatMap(([endpoints, stroke]) => {
    const [start, end] = endpoints.map((index) => projections[index]);
    if (!(start?.isInPlane && end?.isInPlane)) return [];
    const dashMm = start.isDetected && end.isDetected ? 0 : 3 * strokeMm;
    const coordinates = { x1: start.x, y1: start.y, x2: end.x, y2: end.y };
    return createSvgElement("line", { ...coordinates, stroke, "stroke-dasharray": dashMm });
  });

  const circles = projections.filter(({ isInPlane }) => isInPlane).map(({ index, x, y, isDetected }) => {
    const { colour } = pageData.keypoints[index];
    const style = isDetected
      ? { r: 2.2 * strokeMm, fill: colour, stroke: "black" }
      : { r: 3 * strokeMm, fill: "none", stroke: colour };
    const tooltip = createSvgElement("title", {}, getKeypointName(index));
    const circle = createSvgElement("circle", { cx: x, cy: y, "stroke-width": 0.6 * strokeMm, ...style }, tooltip);
    circle.onclick = () => onSelect(index);
    return circle;
  });

  const viewBox = `${-widthMm / 2} ${-widthMm / 2} ${widthMm} ${widthMm}`;
  const slices = plane.showsSlices ? createSliceOutlines(plane, scene) : [];
  return createSvgElement("svg", { viewBox, "stroke-width": strokeMm }, ...slices, ...lines, ...circles);
}

/** Return a figure of `plane` with its image, skeleton overlay, caption and orientation labels. */
function createPlaneFigure(plane, scene, sampleGreyLevel, bones, onSelect) {
  // Without keypoints, L and R are the mother's sides, so they do not take the fetus's colours.
  const getLabelClass = (label) => (scene.keypointsMm && { L: "left", R: "right" }[label]) || "";
  return createHtmlElement(
    "figure",
    {},
    renderPlane(plane, sampleGreyLevel),
    createSkeletonOverlay(plane, scene, bones, onSelect),
    createHtmlElement("figcaption", {}, plane.title),
    ...[...plane.edgeLabels].map((label) => createHtmlElement("span", { className: getLabelClass(label) }, label)),
  );
}
