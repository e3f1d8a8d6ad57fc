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
  - Start:
      - Tutorial: tutorial.md
      - concepts.md
  - Bring your code:
      - running.md
      - from-mpu.md
      - from-verl.md
  - Train:
      - training.md
      - rl.md
      - huggingface.md
      - adapters.md
      - transformer-engine.md
      - modules.md
      - images.md
  - Save and move weights:
      - checkpoints.md
      - resharding.md
      - rollout.md
  - Keep a run sound:
      - check.md
      - testing.md
      - witness.md
      - recovery.md
  - Reference:
      - api.md
      - commands.md
      - families.md
      - settings.md
      - optimizer.md
      - refused-settings.md
      - group-options.md
      - rng.md
      - checkpoint-format.md
      - limits.md
      - Benchmarks:
          - benchmarks/index.md
          - benchmarks/core.md
          - benchmarks/training.md
          - benchmarks/checkpoint.md
          - benchmarks/reshard.md
          - benchmarks/rollout.md
          - benchmarks/witness.md
          - benchmarks/check.md
          - benchmarks/recovery.md
  - Change pgkit:
      - architecture.md
      - patches.md
