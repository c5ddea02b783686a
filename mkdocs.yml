site_name: keepstep
theme: readthedocs
use_directory_urls: false
hooks: [tools/manual.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            filters: ["!^_", "!^on_", "!^(info|scope)$"]
nav:
  - index.md
  - Start: [tutorial.md, run.md, migrating.md]
  - Tasks: [managing.md, checking.md, trackers.md, runs.md, restoring.md, state.md, data.md, distributed.md, large-models.md, buckets.md, mirror.md, snapshots.md, optimizers.md, command.md, formats.md]
  - Frameworks: [jax.md, keras.md, tensorflow.md]
  - Trainers: [transformers.md, accelerate.md, lightning.md, trainers.md, rl.md]
  - Reference: [troubleshooting.md, api.md, reference.md, reliability.md, performance.md, format.md]
  - Project: [architecture.md, contributing.md, changelog.md]
