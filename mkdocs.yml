site_name: safegym
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            # mypy checks the types, and one entry may describe two arguments, as in "unsafe, goal: ...".
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            # The sources and their stubs are parsed, never imported, which keeps the build quick.
            allow_inspection: false
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_", "^__call__$"]
nav:
  - index.md
  - tutorial.md
  - promises.md
  - glossary.md
  - Guides:
      - certify.md
      - specs.md
      - requirements.md
      - recipes.md
      - conditions.md
      - rare.md
      - proofs.md
      - agents.md
      - deployed.md
      - report.md
      - decisions.md
      - training.md
      - scale.md
      - logs.md
      - estimates.md
      - tabular.md
      - environments.md
  - Reference:
      - reference.md
      - reference/cli.md
      - reference/certify.md
      - reference/conditions.md
      - reference/rare.md
      - reference/proofs.md
      - reference/specs.md
      - formulas.md
      - reference/agents.md
      - reference/deployed.md
      - reference/report.md
      - reference/decisions.md
      - reference/training.md
      - reference/logs.md
      - reference/estimates.md
      - reference/tabular.md
      - formats.md
  - API:
      - api/certify.md
      - api/rare.md
      - api/proofs.md
      - api/specs.md
      - api/agents.md
      - api/report.md
      - api/training.md
      - api/logs.md
      - api/tabular.md
      - api/errors.md
  - Methods:
      - methods/certificates.md
      - methods/rare.md
      - methods/proofs.md
      - methods/embedding.md
      - methods/decisions.md
      - methods/tabular.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/certify.md
      - benchmarks/conditions.md
      - benchmarks/risk.md
      - benchmarks/proofs.md
      - benchmarks/deployed.md
      - benchmarks/formulas.md
      - benchmarks/tails.md
      - benchmarks/embedding.md
      - benchmarks/learned-step.md
      - benchmarks/temporal.md
      - benchmarks/decisions.md
      - benchmarks/training.md
      - benchmarks/tabular.md
      - benchmarks/logs.md
  - architecture.md
