# zensical build --strict -f .mkdocs.yml
# Zensical reads only below the folder of this file, and writes to site/.
site_name: rlkit
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            # `settings:` documents `**settings`.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: ["!^_"]

nav:
  - Start:
      - index.md
      - Train on maths: maths.md
      - Train an agent: agents.md
      - Train on images: vision.md
      - Train on a 24 GB card: sizing.md
      - Train on eight GPUs: distributed.md
      - troubleshooting.md
  - Learn:
      - tutorials.md
      - grpo.md
      - recipes.md
      - from-trl.md
      - from-verl.md
      - from-torchrl.md
  - Tasks:
      - data.md
      - rewards.md
      - envs.md
      - tools.md
      - tool-use.md
      - other-envs.md
      - endpoint.md
  - Parts:
      - batch.md
      - policy.md
      - models.md
      - engines.md
      - collectors.md
      - episodes.md
      - chat.md
      - transforms.md
      - buffers.md
      - objectives.md
      - learner.md
  - Methods:
      - papers.md
      - sampling.md
      - offline.md
  - Runs:
      - runs.md
      - evaluation.md
      - metrics.md
      - report.md
      - loggers.md
  - Scale:
      - devices.md
      - lora.md
      - precision.md
      - export.md
      - async.md
      - ray.md
      - performance.md
  - Reference:
      - architecture.md
      - internals.md
      - api.md
