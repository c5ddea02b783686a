"""How the processes of a job agree. One process is a world of one, which agrees with itself.

They talk through the key-value store that their framework's engine has, and so never touch the
collectives of training. In each round every rank leaves a message for rank 0, which decides and
answers each. An error on any rank becomes the answer, so that all raise it.
"""
