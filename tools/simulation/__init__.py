"""Simulation of fetal EPI with ground-truth keypoints, of its artefacts, and of a scanner in a closed loop."""
