site_name: pplci
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Start: index.md
  - Your study:
      - An experiment: experiment.md
      - A screen: screens.md
      - A cohort and a graph: cohort.md
      - A table and no graph: table.md
      - A PyMC model and no graph: pymc.md
  - Tutorial: tutorial.md
  - Using it:
      - Choosing a method: methods.md
      - Reading a set: results.md
      - Estimands and estimates: estimands.md
      - Mediation and joint interventions: mediation.md
      - Dose-response curves: dose-response.md
      - Data: data.md
      - Screens in detail: screen-reference.md
      - Models: models.md
      - Mixed families, unknown graph: mixed-families.md
      - Posteriors: posteriors.md
      - Studies and planning: studies.md
      - Extending: extending.md
  - Evidence:
      - Mathematics: mathematics.md
      - Coverage audit: audit.md
      - The thesis, rerun: thesis.md
      - Speed: speed.md
  - Reference:
      - Glossary: glossary.md
      - Limits: limits.md
      - API: api.md
      - Commands: commands.md
      - Architecture: architecture.md
