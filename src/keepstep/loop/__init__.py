"""`Run`: training loops that resume by themselves, on top of a `CheckpointManager`.

A script cannot jump into the middle of its loops. After a restart it runs from its first line, and
on its way to the saved position it *replays* code that has run before: the setup between creating
the `Run` and the loop, and the top of the interrupted epoch. Two things make that harmless.

- Replayed code starts with the RNG states and counters that it had the first time, so it computes
  the same local variables, such as an epoch's permutation. See `marks.py` and `shuffles.py`.
- When the script *arrives* at the saved position, whatever the replayed code did to the tracked
  objects is undone. See `replaying.py`.
"""
