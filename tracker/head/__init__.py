"""The head stage: detection, validation, twin association, and registration to the reference volume."""
