# For `wandb sweep`. Add your own overrides, such as data.path=labels.jsonl, to the command.
command: ["${env}", knot, train, logger=wandb, "baselines=[]", data.seed=0, "${args_no_hyphens}"]
method: bayes
run_cap: 30
metric: { name: final/dev/mse, goal: minimize }
parameters:
  model.factors: { values: [2, 10, 30, 60] }
  model.layers: { values: [0, 1, 2, 3] }
  model.width: { values: [32, 64, 128] }
  model.lr: { distribution: log_uniform_values, min: 0.0003, max: 0.01 }
