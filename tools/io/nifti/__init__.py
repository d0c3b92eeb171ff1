"""NIfTI files, series and headers, and BIDS data sets."""
