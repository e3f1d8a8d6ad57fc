site_name: pgkit
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - tables
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - concepts.md
  - Adopting:
      - running.md
      - from-mpu.md
      - from-verl.md
  - Using:
      - group-options.md
      - training.md
      - rl.md
      - settings.md
      - optimizer.md
      - transformer-engine.md
      - rng.md
      - checkpoints.md
      - checkpoint-format.md
      - huggingface.md
      - families.md
      - adapters.md
      - resharding.md
      - rollout.md
      - witness.md
      - recovery.md
      - testing.md
      - commands.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/core.md
      - benchmarks/training.md
      - benchmarks/checkpoint.md
      - benchmarks/reshard.md
      - benchmarks/rollout.md
      - benchmarks/witness.md
      - benchmarks/recovery.md
  - Reference:
      - limits.md
      - architecture.md
      - patches.md
      - api.md
