site_name: metatf
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Tutorials:
      - A first rule: tutorial.md
      - Searching from laws: search-tutorial.md
      - Sampling a model better: radon.md
  - Recipes:
      - Recipes: recipes.md
      - Whole models: whole-models.md
      - Layers: layers.md
      - Model files: files.md
      - Checking: checking.md
      - Summary: summary.md
      - Pictures: pictures.md
      - Profiling: profiling.md
      - Callbacks: callbacks.md
      - Variables: variables.md
      - Extending metatf: extending.md
  - Explanation:
      - Terms: terms.md
      - Rewriting: rewriting.md
      - Facts: facts.md
      - Relations: relations.md
      - Architecture: architecture.md
      - Beside other tools: comparison.md
      - From symbolic-pymc: symbolic-pymc.md
  - Reference:
      - Patterns: patterns.md
      - The rule library: rule-library.md
      - Search: search.md
      - Probability: probability.md
      - The Inference Gym: inference-gym.md
      - The command: command-line.md
      - API: api.md
      - Limits: limits.md
      - Figures: figures.md
      - Changelog: changelog.md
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
