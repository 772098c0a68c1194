# A change here re-runs only the stages that read its section.

data:
  recipe: images
  source: tasks/treadle_tasks/samples/images  # a file, a folder or an s3:// prefix
  torchvision: null  # a data set to download in place of the source, such as FashionMNIST
  image_size: auto  # pixels a side

split:
  validation: 0.1
  test: 0.1  # unless the source has a test set of its own
  seed: 0

model:
  backbone: cnn  # or a torchvision model, such as resnet18
  pretrained: false  # true downloads the backbone's weights; or a file that holds them
  width: auto
  depth: auto
  flip: true  # mirror half of the training images; turn off for digits and text
  shift: 0.04  # move training images by up to this share of their size
  init_from: null  # a model.ckpt whose weights to start from

optimizer:
  name: adamw  # or adam, sgd
  lr: 0.005
  weight_decay: 0.05
  schedule: one_cycle  # or constant

trainer:
  max_epochs: 12
  batch_size: 128  # over all ranks
  shuffle: true
  seed: 0
  precision: auto  # auto (bf16 where the hardware has it), 32, bf16-mixed, 16-mixed
  patience: null  # stop after this many epochs without a better validation score
  accumulate_grad_batches: 1
  gradient_clip_val: null
  strategy: ddp  # or fsdp; used with several ranks
  compile: false

# Where `fit` runs. Changing this makes no stage stale.
resources:
  accelerator: auto  # or cpu, gpu
  devices: 1  # ranks on each node
  nodes: 1
  pool: auto  # deployed runs: auto sends GPUs or several ranks to the pool gpu; or local, or a name
  evaluate_on_pool: false  # send validate and test there too
  wait_seconds: 900  # fail if the pool has had no worker for this long
  checkpoint_seconds: 120  # resume state is kept this often, and after each epoch

# When a nightly run's model replaces the champion.
promotion:
  metric: auto  # several measures; or one key of reports/test.json
  mode: auto  # or min, max, where the metric's name does not tell
  floor: null  # the worst test score to accept
  tolerance: 0.01  # refuse a model that is surely worse by more than this
  max_drop: 0.05  # or whose score falls by more than this
  max_row_loss: 0.2  # stop if the data has lost more than this share of its rows
  warm_start: false  # start from the champion's weights
  notify: null  # a Prefect notification block, as TYPE/NAME
  keep: 10  # refused models to keep
