"""Format-independent assembly of scanner images (slices, mosaics or 3D images) into volumes."""
