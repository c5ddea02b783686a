"""Coordination between the processes of a job. A single process is a job with world size 1.

Ranks communicate through their framework's key-value store, so they never interfere with the
collectives of training. In each round, every rank posts a message for rank 0, which decides and
answers each rank. An error on any rank becomes the answer, so that all ranks raise it.
"""
