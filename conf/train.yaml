# Train the learned prior: python -m sepmelody.run --config-name train dataset.root=DIR
defaults:
  - common
  - dataset: folder
  - training: default
  - cluster: null
  - _self_

voices: [] # files or directories of unaccompanied singing
instruments: [] # of solo instruments, used only as accompaniment
instrumentals: [] # of full mixes without vocals
cache: null # a directory for preprocessed recordings; runs may share it
network: null # your own: '++network={_target_:mine.Network}'
loss: null # your own: '++loss={_target_:mine.loss,_partial_:true}'
start_from: null # a weights file to fine-tune, or "shipped"
shards: 1
