site_name: metatf
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - tutorial.md
  - Tasks:
      - terms.md
      - patterns.md
      - rewriting.md
      - relations.md
      - files.md
      - command-line.md
      - rule-library.md
      - checking.md
      - pictures.md
      - profiling.md
      - callbacks.md
      - variables.md
      - probability.md
      - symbolic-pymc.md
  - Reference:
      - api.md
      - limits.md
      - figures.md
      - architecture.md
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_bases: false
            merge_init_into_class: true
            heading_level: 3
