site_name: safegym
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - promises.md
  - Agents:
      - certify.md
      - specs.md
      - agents.md
      - report.md
      - decisions.md
      - scale.md
  - Logs:
      - logs.md
      - estimates.md
  - tabular.md
  - environments.md
  - Reference:
      - reference.md
      - formats.md
  - Methods:
      - methods/certificates.md
      - methods/embedding.md
      - methods/decisions.md
      - methods/tabular.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/certify.md
      - benchmarks/embedding.md
      - benchmarks/decisions.md
      - benchmarks/tabular.md
      - benchmarks/logs.md
  - architecture.md
