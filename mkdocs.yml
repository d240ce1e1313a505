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

extra_css: [api/style.css]

plugins:
  - search:
      separator: '[\s\-.,:()=]+'  # so that "AdamW" finds `tf_optim.AdamW`
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/docs_api.py]
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            members: false  # a page lists those that it shows
            merge_init_into_class: true
            separate_signature: true  # which Ruff formats
            line_length: 88
            show_bases: false
            show_root_heading: true
            show_source: false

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
  - Getting started: index.md
  - install.md
  - Guides:
      - migrating.md
      - addons.md
      - choosing.md
      - fine-tuning.md
      - memory.md
      - ema.md
      - sparsity.md
      - custom-loops.md
      - distribution.md
      - troubleshooting.md
  - Reference:
      - options.md
      - saving.md
      - configs.md
      - extending.md
      - quantization.md
      - other-libraries.md
      - gpu.md
      - benchmarks.md
      - time-to-loss.md
  - API reference:
      - Overview: api/index.md
      - api/optimizers.md
      - api/optimizer.md
      - api/groups.md
      - api/callbacks.md
      - api/schedules.md
      - api/loaders.md
      - api/addons.md
      - api/constraints.md
      - api/sparsity.md
      - api/quantization.md
      - api/distribute.md
      - api/demo.md
      - api/keras-versions.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
