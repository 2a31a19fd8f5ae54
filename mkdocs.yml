site_name: padless
site_dir: build/site
strict: true
use_directory_urls: false  # So that links work when the site is opened from a disk.
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: |
  /examples/
  /tests/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]

hooks: [docs/site_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors.

nav:
  - index.md
  - Tutorials:
      - tutorials/first-run.md
      - tutorials/chats.md
      - tutorials/continue-pretraining.md
      - tutorials/bert.md
      - tutorials/translation.md
      - tutorials/scale-out.md
  - How-to guides:
      - how-to/trainer.md
      - how-to/batch-size.md
      - how-to/lora.md
      - how-to/experts.md
      - how-to/distillation.md
      - how-to/classification.md
      - how-to/tagging.md
      - how-to/preference.md
      - how-to/reward.md
      - how-to/mixtures.md
      - how-to/agent-logs.md
      - how-to/grouping.md
      - how-to/streaming.md
      - how-to/tokenizers.md
      - how-to/validation.md
      - how-to/runs.md
      - how-to/checkpoints.md
      - how-to/scaling.md
      - how-to/long-context.md
      - how-to/serving.md
      - how-to/migrating.md
      - how-to/own-loop.md
      - how-to/own-objective.md
  - Reference:
      - reference/options.md
      - reference/training.md
      - reference/formats.md
      - reference/data.md
      - reference/masked.md
      - reference/translation.md
      - reference/preference.md
      - reference/classifiers.md
      - reference/optimizers.md
      - reference/python.md
      - reference/api.md
      - reference/json.md
      - reference/stored-formats.md
      - reference/architectures.md
      - reference/limits.md
  - Explanation:
      - explanation/exactness.md
      - explanation/shared-prefixes.md
      - explanation/delimiters.md
      - explanation/architecture.md
      - explanation/benchmarks.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - how-to/development.md
