"""Body shape estimation from keypoints and masks, after Liu et al. 2025: registration, biometry and model learning.

In this package, a frame is one time point of a series.
"""
