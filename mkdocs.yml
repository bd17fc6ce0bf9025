# `make docs` builds the manual into site/.
site_name: hpcrl
site_description: Distributed reinforcement learning on HPC clusters
use_directory_urls: false # so that the links also work when the folder is opened without a server
strict: true
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # web fonts would come from another host
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections
    - navigation.tabs
    - search.highlight
  palette:
    primary: blue grey

extra_css:
  - style.css

hooks:
  - docs/linked_files.py

watch:
  - hpcrl

plugins:
  - search:
      # Words end at dots too. A key's `algo.` is dropped, as it would match every title with "algorithm".
      separator: '[\s\-.,:=/()\[\]"]+|algo\.'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            members: false # a page lists the members that are public
            heading_level: 2
            show_root_heading: true
            show_bases: false
            show_source: false
            show_labels: false
            show_attribute_values: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 80

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # GitHub's anchors

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-run.md
      - tutorials/cluster.md
      - tutorials/paper.md
      - tutorials/robots.md
      - tutorials/smax.md
      - tutorials/doom.md
      - tutorials/pommerman.md
  - How-to:
      - Runs and results:
          - how-to/installing.md
          - how-to/config.md
          - how-to/results.md
          - how-to/evaluating.md
          - how-to/repeating.md
          - how-to/tuning.md
          - how-to/debugging.md
      - Clusters:
          - how-to/slurm.md
          - how-to/profiles.md
          - how-to/centres.md
          - how-to/containers.md
          - how-to/kubernetes.md
          - how-to/gpus.md
          - how-to/compiling.md
      - Envs:
          - how-to/envs.md
          - how-to/atari.md
          - how-to/tensor-envs.md
          - how-to/simulators.md
          - how-to/jax-envs.md
          - how-to/gpu-simulators.md
      - Your own code:
          - how-to/extending.md
          - how-to/research.md
          - how-to/networks.md
          - how-to/entities.md
          - how-to/fine-tuning.md
      - Learning from data:
          - how-to/replay.md
          - how-to/goals.md
          - how-to/offline.md
          - how-to/imitation.md
      - Several agents:
          - how-to/teams.md
          - how-to/games.md
          - how-to/league.md
      - From other libraries:
          - how-to/from-sb3-and-cleanrl.md
          - how-to/di-engine.md
  - Algorithms:
      - algorithms/index.md
      - algorithms/ppo.md
      - algorithms/a2c.md
      - algorithms/impala.md
      - algorithms/rnd.md
      - algorithms/dqn.md
      - algorithms/r2d2.md
      - algorithms/pqn.md
      - algorithms/sac.md
      - algorithms/td3.md
      - algorithms/flashsac.md
      - algorithms/iql.md
      - algorithms/bc.md
      - algorithms/mappo.md
      - algorithms/qmix.md
  - Reference:
      - reference/commands.md
      - reference/keys.md
      - reference/features.md
      - reference/run-directory.md
      - reference/tested.md
      - reference/glossary.md
      - Python API:
          - reference/api/index.md
          - reference/api/runs.md
          - reference/api/policies.md
          - reference/api/callbacks.md
          - reference/api/algorithms.md
          - reference/api/trainer.md
          - reference/api/data.md
          - reference/api/networks.md
          - reference/api/losses.md
          - reference/api/leagues.md
  - Explanations:
      - explanations/design.md
      - explanations/faults.md
      - explanations/measurements.md
      - explanations/contributing.md
  - Changelog: repository/CHANGELOG.md
