"""Measuring whether a resume is exact, and naming what was lost if it is not.

A job that crashes has usually trained past its last checkpoint, and the resumed job repeats those
steps. So the first job records small *probes* of its state, and the second compares itself with
them. Nothing in this package changes a live value or a checkpoint.

| Module | Job |
|---|---|
| `records` | The data that is recorded |
| `observer` | Taking those records from live objects and from the script's variables |
| `variables`, `loops` | Finding the script's variables, and what its loop does with them |
| `untracked_objects` | The early warning about a variable that changes and is not saved |
| `comparison` | Comparing two probes, and telling rounding noise from lost state |
| `causes` | Naming what was lost, and the line that saves it |
| `files` | Reading probes from a run's history, and writing to it in the background |
| `monitor` | The check of every real resume |
| `trial`, `judging` | A process under `keepstep check`, and the verdict on such processes |
"""
