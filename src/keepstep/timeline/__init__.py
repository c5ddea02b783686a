"""A run's timeline: its starts and resumes, saves, warnings and metrics, for `keepstep log`.

Nothing else depends on the timeline, so a failure to write it is never an error.

| Module | Job |
|---|---|
| `records` | The data that is stored |
| `thinning` | Merging neighbouring records, so that a long run's timeline stays small |
| `files` | Reading and writing timeline files, and archiving those of old attempts |
| `recorder` | Recording the timeline of a running job |
| `reading` | Joining the attempts of a run, with what its checkpoints and the resume check add |
"""
