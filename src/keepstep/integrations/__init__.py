"""keepstep inside the training loops of other libraries.

Each library has one package. Those packages reach keepstep's internals only through `common/`.
"""
