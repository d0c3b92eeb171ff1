"""Preprocessing of a volume: bias-field correction, artifact detection and resampling."""
