# Start from the bundled estimator, and adapt it to your own teacher.
init: bundled
lr: 1.0e-3
