"""Refits the calibration entries of a model's manifest. Each module measures samples and fits one entry to them."""
