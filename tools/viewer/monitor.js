// The live monitor: polls the server's /state endpoint, and redraws what has changed.

const POLL_INTERVAL_MS = 200;
const REQUEST_TIMEOUT_MS = 3000;
const NO_IMAGE_MESSAGE = "No image was received. Start fetaltrack serve with --images.";

let drawnRevision = "";  // While this is the current revision, the server omits the scene and the charts.
let drawnState = {};

const OFFLINE_STATE = {
  header: ["monitor offline", "idle", "this page cannot connect to fetaltrack monitor"],
  isStale: true,
};

/** Return the monitor's state with its scene decoded, or `OFFLINE_STATE` if the server does not reply. */
async function fetchState() {
  try {
    const response = await fetch(`state?revision=${drawnRevision}`, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
    const state = await response.json();
    return { ...state, decodedScene: await decodeScene(state.scene) };
  } catch (error) {
    console.warn(error);
    return { ...drawnState, ...OFFLINE_STATE, revision: drawnRevision };
  }
}

/** Display a state from `fetchState`. This is synchronous, so the header and the scene change in the same frame. */
function drawState({ header, isStale, areSlicesWithdrawn, revision, subjectId, decodedScene, chartData }) {
  showHeader(header);
  document.body.dataset.stale = isStale;
  const severity = getSliceSeverity(header);
  const hasSliceColourChanged = setSliceSeverity(areSlicesWithdrawn ? null : isStale ? "idle" : severity);
  if (revision !== drawnRevision) {
    drawScene(decodedScene, subjectId, decodedScene.scene && NO_IMAGE_MESSAGE);
    drawCharts(chartData);
  } else if (hasSliceColourChanged) {
    drawBody(displayed.scene, subjectId);
  }
  drawnRevision = revision;
}

/** Fetch and display the monitor's state, then schedule the next poll. */
async function pollState() {
  try {
    drawnState = await fetchState();
    drawState(drawnState);
  } finally {
    setTimeout(pollState, POLL_INTERVAL_MS);
  }
}

drawScene({ scene: null });
pollState();
