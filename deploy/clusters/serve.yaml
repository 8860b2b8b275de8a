# Eyrie as a Serve config, for a Ray cluster that already runs and has Eyrie on every node:
#
#     serve deploy deploy/clusters/serve.yaml
#
# Start each node with the variables in environment.sh, and with EYRIE_API_KEY if you want a key.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1  # Serve's own default for a config file is 0.0.0.0
  port: 8000

applications:
  - name: eyrie  # the name that eyrie.Client.connect looks for
    route_prefix: /
    import_path: eyrie:build_app
    args:  # the flags in docs/serving.md
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      mm_processor_kwargs: {size: {longest_edge: 512}}
      pipeline_parallel_size: 2
