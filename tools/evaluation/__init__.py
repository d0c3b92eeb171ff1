"""Measurement of the tracker's accuracy against labels and against simulated ground truth."""
