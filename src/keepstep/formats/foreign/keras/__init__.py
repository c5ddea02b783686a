"""The files of Keras, read through h5py. Keras is not imported."""
