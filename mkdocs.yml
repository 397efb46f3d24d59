site_name: jaxrl
site_description: Functional reinforcement learning on JAX
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            filters: public
            members_order: __all__
            show_bases: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_source: false
            show_submodules: false
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Train from Python: training.md
      - Run, stop and resume: runs.md
      - Choose an environment: environments.md
      - Train robots, Craftax and Jumanji: suites.md
      - Go from a simulator to a deployed policy: deploying.md
      - Learn from data: data.md
      - Train several agents: agents.md
      - Sweep and search: sweeps.md
      - Make tables and plots: comparing.md
      - Use accelerators and several hosts: accelerators.md
      - Export a policy: export.md
      - Record a policy: recording.md
      - Come from another library: migrating.md
  - Your own code:
      - Overview: extending.md
      - An algorithm: own-algorithm.md
      - A network or an optimiser: own-network.md
      - An environment: own-environment.md
  - Background:
      - Concepts: concepts.md
      - Spaces: spaces.md
      - A2C: algorithms/a2c.md
      - PPO: algorithms/ppo.md
      - IMPALA: algorithms/impala.md
      - AMIGo: algorithms/amigo.md
      - REINFORCE: algorithms/reinforce.md
      - PQN: algorithms/pqn.md
      - DQN and Rainbow: algorithms/dqn.md
      - SAC, TD3 and CrossQ: algorithms/sac-td3.md
      - The replay buffer: replay.md
      - Results: results.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
  - Reference:
      - Settings: settings.md
      - jaxrl: reference/jaxrl.md
      - The algorithms' modules: reference/algorithms.md
      - jaxrl.extend: reference/extend.md
      - jaxrl.feeds: reference/feeds.md
      - jaxrl.networks: reference/networks.md
      - jaxrl.ops: reference/ops.md
      - jaxrl.suites: reference/suites.md
      - Stored formats: formats.md
