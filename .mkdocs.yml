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
  - index.md
  - idea.md
  - method.md
  - hooks.md
  - data.md
  - making.md
  - models.md
  - gpus.md
  - explain.md
  - mining.md
  - compare.md
  - iti.md
  - judge.md
  - helper.md
  - export.md
  - diff.md
  - features.md
  - behaviours.md
  - reproduce.md
  - sites.md
  - operators.md
  - long-runs.md
  - localize.md
  - figures.md
  - commands.md
  - speed.md
  - reference.md
  - development.md
  - changelog.md
