"""Reading and writing of keypoint labels, recorded keypoint motion and brain segmentations."""
