"""The SMPL body model, and its fit to the keypoints of each volume."""
