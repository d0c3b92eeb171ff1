"""Construction of the fetal SMPL body model from geometric primitives, and learning of its priors."""
