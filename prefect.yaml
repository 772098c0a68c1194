# The deployments. `treadle up` and `treadle deploy` register them.
name: fashion

# Workers fetch no code: a run copies the project at `project`, and sends what `fit` needs
# through the DVC remote.
pull: []

deployments:
  - name: fashion
    entrypoint: treadle_flows.train.train
    parameters:
      project: "{{ $PWD }}"
    work_pool:
      name: cpu

  - name: fashion
    entrypoint: treadle_flows.nightly.nightly
    parameters:
      project: "{{ $PWD }}"
    schedules:
      - slug: nightly
        cron: "0 2 * * *"
        timezone: UTC
    work_pool:
      name: cpu
      work_queue_name: nightly-fashion  # limited to one run at a time

  - name: fashion
    entrypoint: treadle_flows.fit.fit
    work_pool:
      name: gpu
