"""Commissioning of a sequence with known translations and rotations of a phantom."""
