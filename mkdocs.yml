site_name: jaxseq
theme: readthedocs
nav:
  - index.md
  - ragged.md
  - operations.md
  - recurrent.md
  - attention.md
  - speech.md
  - decoding.md
  - crf-ctc.md
  - modules.md
  - own-model.md
  - models.md
  - migrating.md
  - training.md
  - training-files.md
  - training-jobs.md
  - training-export.md
  - parallel.md
  - onnx.md
  - contract.md
  - speed.md
  - speed-cpu.md
  - gpu.md
  - architecture.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            filters: ["!^_", "^__call__$"]
