site_name: gradserve
site_description: Derivatives of PyTorch models, from a service.
strict: true
use_directory_urls: false # so that site/index.html opens without a server
exclude_docs: /hooks/
watch: [client, common, curvature, layers, examples]

theme:
  name: material
  font: false # web fonts would come from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

extra_css: [tables.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks:
  - docs/hooks/commands.py
  - docs/hooks/examples.py
  - docs/hooks/kinds.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client, common, curvature, layers]
          options:
            docstring_style: google
            docstring_options: {warnings: false, returns_named_value: false}
            filters: ["!^_"]
            merge_init_into_class: true
            preload_modules: [gradserve_common]
            separate_signature: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            line_length: 76

nav:
  - Start: index.md
  - Tasks:
      - Gradients and Hessian-vector products: gradients.md
      - Sharpness and spectra: spectra.md
      - Loss landscapes: landscapes.md
      - Over checkpoints: sweeps.md
      - Uncertainty by Laplace: laplace.md
      - Attribution: attribution.md
      - The texts behind an answer: texts-behind-an-answer.md
      - Exact influence: influence.md
      - Training through a worker: remote.md
      - Checking a model: check.md
      - Plots: plots.md
      - Gradients inside a model: taps.md
      - Deep equilibrium layers: deq.md
      - Reversible networks: reversible.md
      - Interpolation: interp1d.md
      - Curvature in your own process: curvature.md
      - Examples: examples.md
  - Sending jobs:
      - Python: sdk.md
      - Command line: cli.md
      - HTTP: http.md
      - Dashboard: dashboard.md
      - Models and data: models.md
      - Tables: tables.md
      - Jobs, losses and batches: jobs.md
      - Which derivatives are right: derivatives.md
      - GPUs and versions of torch: gpus.md
      - Large jobs: large-jobs.md
      - Memory: memory.md
      - Errors: errors.md
  - Reference:
      - Kinds and their fields: reference/kinds.md
      - gradserve: reference/sdk.md
      - gradserve_layers: reference/layers.md
      - gradserve_curvature: reference/curvature.md
      - Commands: reference/commands.md
  - Running a service:
      - Deploying: deploy.md
      - Operations: operations.md
      - Settings: settings.md
      - The sandbox: sandbox.md
  - Project:
      - Architecture: architecture.md
      - Benchmarks: benchmarks.md
