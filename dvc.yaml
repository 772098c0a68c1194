stages:
  prepare_data:
    cmd: PATH="$PATH:.venv/bin" treadle stage prepare_data
    deps:
      - ${data.source}
      - engine/treadle/version.py
      - tasks/treadle_tasks/data
      - tasks/treadle_tasks/dependencies.py
      - tasks/treadle_tasks/garbage.py
      - tasks/treadle_tasks/integrity
      - tasks/treadle_tasks/layout.py
      - tasks/treadle_tasks/params
      - tasks/treadle_tasks/readers
      - tasks/treadle_tasks/stages/prepare_data.py
      - tasks/treadle_tasks/stages/runner.py
      - tasks/treadle_tasks/yaml_editing.py
    params:
      - data
    outs:
      - data/prepared
  setup:
    cmd: PATH="$PATH:.venv/bin" treadle stage setup
    deps:
      - data/prepared
      - engine/treadle/version.py
      - tasks/treadle_tasks/data
      - tasks/treadle_tasks/dependencies.py
      - tasks/treadle_tasks/garbage.py
      - tasks/treadle_tasks/integrity
      - tasks/treadle_tasks/layout.py
      - tasks/treadle_tasks/params
      - tasks/treadle_tasks/splitting
      - tasks/treadle_tasks/stages/runner.py
      - tasks/treadle_tasks/stages/setup.py
      - tasks/treadle_tasks/yaml_editing.py
    params:
      - split
    outs:
      - data/splits
  fit:
    cmd: PATH="$PATH:.venv/bin" treadle stage fit
    deps:
      - data/prepared
      - data/splits
      - engine/treadle
      - tasks/treadle_tasks/data
      - tasks/treadle_tasks/dependencies.py
      - tasks/treadle_tasks/garbage.py
      - tasks/treadle_tasks/integrity
      - tasks/treadle_tasks/layout.py
      - tasks/treadle_tasks/params
      - tasks/treadle_tasks/recipes
      - tasks/treadle_tasks/reports/measures.py
      - tasks/treadle_tasks/stages/fit.py
      - tasks/treadle_tasks/stages/resume.py
      - tasks/treadle_tasks/stages/runner.py
      - tasks/treadle_tasks/yaml_editing.py
    params:
      - model
      - optimizer
      - trainer
    outs:
      - models/model.ckpt
      - reports/plots/fit
    metrics:
      - reports/fit.json
  validate:
    cmd: PATH="$PATH:.venv/bin" treadle stage validate
    deps:
      - data/prepared
      - data/splits
      - models/model.ckpt
      - engine/treadle
      - tasks/treadle_tasks/data
      - tasks/treadle_tasks/dependencies.py
      - tasks/treadle_tasks/garbage.py
      - tasks/treadle_tasks/inspection.py
      - tasks/treadle_tasks/integrity
      - tasks/treadle_tasks/layout.py
      - tasks/treadle_tasks/params
      - tasks/treadle_tasks/recipes
      - tasks/treadle_tasks/reports
      - tasks/treadle_tasks/scoring.py
      - tasks/treadle_tasks/stages/evaluate.py
      - tasks/treadle_tasks/stages/runner.py
      - tasks/treadle_tasks/yaml_editing.py
    outs:
      - reports/plots/validate
    metrics:
      - reports/validate.json
  test:
    cmd: PATH="$PATH:.venv/bin" treadle stage test
    deps:
      - data/prepared
      - data/splits
      - models/model.ckpt
      - reports/plots/fit
      - engine/treadle
      - tasks/treadle_tasks/data
      - tasks/treadle_tasks/dependencies.py
      - tasks/treadle_tasks/garbage.py
      - tasks/treadle_tasks/inspection.py
      - tasks/treadle_tasks/integrity
      - tasks/treadle_tasks/layout.py
      - tasks/treadle_tasks/params
      - tasks/treadle_tasks/recipes
      - tasks/treadle_tasks/reports
      - tasks/treadle_tasks/scoring.py
      - tasks/treadle_tasks/stages/evaluate.py
      - tasks/treadle_tasks/stages/runner.py
      - tasks/treadle_tasks/yaml_editing.py
    outs:
      - reports/plots/test
      - reports/report.html
    metrics:
      - reports/test.json
plots:
  - Training:
      x: epoch
      y:
        reports/plots/fit/curves.json: [train_loss, val_loss]
      y_label: loss
  - reports/plots/validate/confusion.json:
      title: Confusion matrix (validate)
      template: confusion
      x: predicted
      y: actual
  - reports/plots/validate/calibration.json:
      title: Calibration (validate)
      x: predicted
      y: actual
  - reports/plots/test/confusion.json:
      title: Confusion matrix (test)
      template: confusion
      x: predicted
      y: actual
  - reports/plots/test/calibration.json:
      title: Calibration (test)
      x: predicted
      y: actual
