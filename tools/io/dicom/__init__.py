"""Reading of DICOM files, including vendor-specific tags, mosaics and enhanced multi-frame images."""
