"""Building, fitting, measuring and learning SMPL body models."""
