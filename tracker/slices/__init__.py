"""Slice prescriptions for prospective motion correction, and the scheduling of slice reacquisition."""
