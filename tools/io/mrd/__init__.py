"""Reading of MRD (ISMRMRD) images from HDF5 files, saved streams and network streams."""
