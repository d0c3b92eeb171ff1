"""Export of poses, masks and motion-corrected images in the formats of other tools."""
