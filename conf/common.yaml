defaults:
  - roots: none # roots.NAME=DIR is the root of the dataset NAME
  - _self_

results: results
device: auto
dry_run: false
shards: 1
shard: 0

hydra:
  job:
    name: sepmelody
    chdir: false
  output_subdir: null
  run:
    dir: ${user_path:${results}}/logs/${now:%Y-%m-%d_%H-%M-%S-%f}
  sweep:
    dir: ${user_path:${results}}/logs/${now:%Y-%m-%d_%H-%M-%S-%f}
  callbacks:
    preflight:
      _target_: sepmelody.sweeps.sweep.Preflight
