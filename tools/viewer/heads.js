// Twins: a card for each detected head, which shows where it is and whether it is followed.

const HEAD_MARKER_RADIUS_MM = 45;

/** Return the mother's plane through a head (see scenes.py), with a circle around that head. */
function createHeadFigure({ plane, positionMm }, sampleGreyLevel) {
  const figure = createPlaneFigure(plane, {}, sampleGreyLevel, []);
  const { x, y } = projectPoint(positionMm, plane);
  figure.querySelector("svg").append(createSvgElement("circle", { cx: x, cy: y, r: HEAD_MARKER_RADIUS_MM }));
  return figure;
}

/** Return the card of `head`. In the monitor, a head that is not followed has the command that selects it. */
function createHeadCard(head, sampleGreyLevel) {
  const { positionMm, isFollowed } = head;
  const description = createHtmlElement(
    "div",
    {},
    createHtmlElement("h2", {}, isFollowed ? "Followed" : "Not followed"),
    createHtmlElement("p", {}, `Last detected at LPS ${positionMm.join(", ")} mm.`),
  );
  if (pageData.followCommand && !isFollowed) {
    const command = `${pageData.followCommand} ${positionMm.join(" ")}`;
    const onclick = () => navigator.clipboard.writeText(command);
    description.append(createHtmlElement("code", {}, command), createHtmlElement("button", { onclick }, "Copy command"));
  }
  const figures = sampleGreyLevel ? [createHeadFigure(head, sampleGreyLevel)] : [];
  return createHtmlElement("div", { className: isFollowed ? "followed" : "" }, ...figures, description);
}
