"""Keypoint data without images: pose tables, anatomical proportions, outlier detection and augmentation."""
