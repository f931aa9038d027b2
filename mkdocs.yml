site_name: npuc
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - scripts/hide_marks.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Guide:
      - guide/index.md
      - guide/kernels.md
      - guide/speed.md
      - guide/library.md
      - guide/torch.md
      - guide/models.md
      - guide/npu.md
      - guide/porting.md
  - Reference:
      - reference/api.md
      - reference/functions.md
      - reference/commands.md
      - reference/dialect.md
      - reference/hardware.md
      - reference/accuracy.md
      - reference/calibration.md
      - reference/schedules.md
  - Internals:
      - internals/architecture.md
      - internals/glossary.md
      - internals/lowering.md
      - internals/target.md
      - internals/simulator.md
      - internals/numerics.md
      - internals/checking.md
      - internals/timing.md
      - internals/performance.md
      - internals/contributing.md
