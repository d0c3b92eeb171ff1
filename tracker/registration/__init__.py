"""Rigid registration, shared by the head tracker, the phantom tracker and the fMRI export."""
