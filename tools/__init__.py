"""Everything around the live path: commands, readers, simulator, training and evaluation."""
