"""Bridges that receive images from a scanner as DICOM, MRD or vSend, and send them to the daemon as volumes."""
