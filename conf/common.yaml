# Shared by all commands. The `*_defaults` configs come from the classes in knot/config.py.
defaults:
  - command_defaults
  - teacher: local
  - _self_

# Knot manages its own output directories and logging.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_directory:${output_dir}}
    subdir: .
  callbacks:
    sweep:
      _target_: knot.cli.sweep.SweepCallback
  help:
    app_name: knot
    template: |
      Options are OPTION=VALUE. For example:
        knot train data.path=logs.jsonl teacher.model=NAME output_dir=runs/mine
        knot label data.path=logs.jsonl teacher=server teacher.base_url=http://localhost:8000/v1
        knot train -m model.factors=2,10,30    # a sweep
        knot evaluate checkpoint=runs/mine live.questions=50

      Groups, as in model=paper:

      $APP_CONFIG_GROUPS
      This command's options and their values. Join the levels with dots, as in data.size.train=100.
      Add teacher=server or teacher=function to see the options of those teachers.
      In `knot evaluate`, ??? is the value stored in the checkpoint.

      $CONFIG
