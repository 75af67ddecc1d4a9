site_name: moeplace
site_description: Run Mixture-of-Experts models that do not fit in fast memory
site_dir: target/site
strict: true
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # The sources and the stub are read, so that nothing has to be built or imported.
            allow_inspection: false
            members_order: source
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - index.md
  - Run a model: [server.md, llama.md, mlx.md, running.md, models.md]
  - Plan and size: [planning.md, replay.md, traces.md, balancing.md]
  - Build it into an engine: [cache.md, serving.md, policies.md, checkpoints.md]
  - Reference: [api.md, base-types.md, benchmarks.md, architecture.md]
