"""Reads Keras files through h5py, without importing Keras."""
