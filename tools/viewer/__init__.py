"""Pose visualization: the live monitor and the HTML report, which share their scripts, and Matplotlib overlays."""
