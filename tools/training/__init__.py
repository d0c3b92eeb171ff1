"""Training data, augmentation and trainers for the keypoint, refinement and head networks."""
