site_name: tf_optim
site_description: Keras optimizers whose step is fused into one or two C++ or CUDA ops
site_dir: build/site
use_directory_urls: false  # so that links also work from the file system

theme:
  name: material
  font: false  # the site loads nothing from another host
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

hooks: [scripts/docs_links.py]

plugins:
  - search

markdown_extensions:
  - admonition
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md  # README.md, as scripts/docs_links.py adds it
  - Guides:
      - addons.md
      - architecture.md
      - benchmarks.md
      - configs.md
      - distribution.md
      - extending.md
      - fine-tuning.md
      - gpu.md
      - groups.md
      - install.md
      - migrating.md
      - mixed-precision.md
      - optimizers.md
      - precision.md
      - quantization.md
      - saving.md
      - sparsity.md
      - step.md
      - time-to-loss.md
      - training.md
  - API reference:
      - Overview: api/index.md
  - Project:
      - CHANGELOG.md
