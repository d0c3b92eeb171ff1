// The view that the monitor and the report share: the planes of one scene, and an inspector for the selected keypoint.

const INSPECTOR_WIDTH_MM = 110;
const PAIRED_KEYPOINT_NAMES = ["eye", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"];

/** Return the index of the keypoint `name` on `side`, which is "left", "right", or "" for the midline. */
const findKeypointIndex = (name, side) =>
  pageData.keypoints.findIndex((keypoint) => keypoint.name === name && keypoint.side === side);

/** Return the display name of keypoint `index`, such as "left knee". */
const getKeypointName = (index) => `${pageData.keypoints[index].side} ${pageData.keypoints[index].name}`.trim();

let selectedKeypoint = findKeypointIndex("brain", "");
let displayed = {};  // The `scene` on the page, and its `sampleGreyLevel` function if it has an image.

/** Return the button that selects keypoint `index`. */
function createKeypointButton(index) {
  const { name, side, colour } = pageData.keypoints[index];
  const label = `${side.slice(0, 1).toUpperCase()} ${name}`.trim();
  const onclick = () => selectKeypoint(index);
  return createHtmlElement("button", { ariaLabel: getKeypointName(index), style: `color: ${colour}`, onclick }, label);
}

// Two rows of buttons: the brain and the left keypoints, then the bladder and the right keypoints.
const buttonOrder = [["brain", "left"], ["bladder", "right"]].flatMap(([midlineName, side]) => [
  findKeypointIndex(midlineName, ""),
  ...PAIRED_KEYPOINT_NAMES.map((name) => findKeypointIndex(name, side)),
]);
const keypointButtons = new Map(buttonOrder.map((index) => [index, createKeypointButton(index)]));
getElement("keypoints").append(...keypointButtons.values());

/** Show the confidence of keypoint `index`, and three orthogonal planes through it. */
function selectKeypoint(index) {
  selectedKeypoint = index;
  const { scene, sampleGreyLevel } = displayed;
  getElement("inspector").hidden = !scene?.keypointsMm;
  getElement("inspector-planes").replaceChildren();
  if (!scene?.keypointsMm) return;

  const isEstimated = (keypoint) => scene.confidence[keypoint] < pageData.minConfidence;
  for (const [keypoint, button] of keypointButtons) {
    button.ariaPressed = keypoint === index;
    button.classList.toggle("estimated", isEstimated(keypoint));
  }
  const detectionState = isEstimated(index) ? "estimated" : "detected";
  getElement("selected-keypoint").textContent =
    `${getKeypointName(index)}: ${detectionState}, confidence ${scene.confidence[index].toFixed(2)}`;
  if (!sampleGreyLevel) return;

  for (const plane of scene.orthogonalPlanes[pageData.keypoints[index].part]) {
    const centredPlane = { ...plane, centreMm: scene.keypointsMm[index], widthMm: INSPECTOR_WIDTH_MM };
    getElement("inspector-planes").append(createPlaneFigure(centredPlane, scene, sampleGreyLevel, [], selectKeypoint));
  }
}

/** Return `scene`, which may be null, with a `sampleGreyLevel` function if it has an image. */
const decodeScene = async (scene) => ({ scene, sampleGreyLevel: scene?.atlas && await createSampler(scene.atlas) });

/** Return the figures of the main planes of a scene from `decodeScene`. */
const createSceneFigures = ({ scene, sampleGreyLevel }) => (sampleGreyLevel ? scene.planes : [])
  .map((plane) => createPlaneFigure(plane, scene, sampleGreyLevel, pageData.bones, selectKeypoint));

/**
 * Draw a scene from `decodeScene`, or clear the view if it is null. This is synchronous, so that the caller can change
 * the header in the same frame.
 * `subjectId` changes with the fetus, even if the series name does not.
 * `noImageMessage` is shown if the scene has no image.
 */
function drawScene(decodedScene, subjectId, noImageMessage) {
  displayed = decodedScene;
  const { scene, sampleGreyLevel } = decodedScene;
  const usesOtherBodyModel = scene?.keypointsMm && !scene.mesh;
  const notes = [
    !sampleGreyLevel && noImageMessage,
    usesOtherBodyModel && "This pose uses another body model. Pass that model as --body to display the mesh.",
  ];
  getElement("note").textContent = notes.filter(Boolean).join(" ");
  getElement("heads").replaceChildren(...(scene?.heads ?? []).map((head) => createHeadCard(head, sampleGreyLevel)));
  getElement("planes").replaceChildren(...createSceneFigures(decodedScene));
  const labelParts = scene ? [scene.series, `volume ${scene.index}`] : [];
  getElement("volume-label").textContent = labelParts.filter(Boolean).join(", ");
  selectKeypoint(selectedKeypoint);
  drawBody(scene, subjectId);
}
