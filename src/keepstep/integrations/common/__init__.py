"""The one interface between keepstep's internals and the trainer integrations.

Beyond this package, an integration imports only the public names, `keepstep.runtime` and
keepstep's packages for its own framework. import-linter enforces that. The interface is not public.

| Module | What a trainer needs |
|---|---|
| `storage` | Finding checkpoints, and inspecting one without loading it: `Storage`, `SavedTree` |
| `managed_run` | Resuming and pruning a run that a `CheckpointManager` owns: `ManagedRun` |
| `named_run` | A run whose checkpoints the trainer names and deletes: `NamedRun`, `Fallback` |
| `checks` | `harmless=`, and warnings about state that no checkpoint holds: `Checks` |
| `resume_checks` | Checking each resume against the interrupted run: `ResumeChecks` |
| `check_command` | Leaving the real run alone under `keepstep check` |
| `live_objects` | What keepstep's adapters know about a live object |
| `callbacks` | Naming callbacks, and reporting the state that they do not save |
| `trainer_objects` | Saving the attributes of a trainer and its callbacks: `TrainerObjects` |
| `start_hooks` | Making the hooks at an epoch's start take effect once: `StartHooks` |
| `edits` | Keeping or reporting an edited learning rate without a manager: `Edits` |
| `loaders` | Making PyTorch's data loaders resumable |
| `overriding` | Checking and temporarily overriding a trainer's methods |
"""
