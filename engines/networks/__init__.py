"""The torch definitions of the networks.

The attribute names of layers, parameters and buffers are the keys of stored weights, and must not be renamed.
"""
