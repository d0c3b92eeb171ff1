"""Keypoint detection: from the heatmaps of the keypoint network to a skeleton with calibrated confidences."""
