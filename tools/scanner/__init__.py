"""Scanner integration: bridges, commissioning and export diagnosis."""
