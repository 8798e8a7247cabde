# From this folder: harbor run -c job.yaml
environment:
  import_path: envfarm.adapters.harbor:EnvfarmEnvironment
agents:
  - name: oracle
  - name: nop
datasets:
  - path: tasks
n_concurrent_trials: 4
