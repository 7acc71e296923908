site_name: isv-lens
site_dir: .site
strict: true
theme: readthedocs
exclude_docs: "*.py"
hooks: [docs/site_hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_root_full_path: false, show_source: false, docstring_options: {warnings: false}}
nav:
  - Start: [index.md, idea.md]
  - Prepare a concept: [data.md, making.md, helper.md]
  - Find inverted heads: [method.md, mining.md]
  - Explain: [explain.md, localize.md]
  - Steer: [compare.md, iti.md, hooks.md, sites.md, operators.md, judge.md]
  - Share: [figures.md, export.md]
  - Compare two models: [diff.md, features.md, behaviours.md]
  - Run at scale: [models.md, gpus.md, long-runs.md, speed.md, reproduce.md]
  - Look something up: [commands.md, reference.md, changelog.md, development.md]
