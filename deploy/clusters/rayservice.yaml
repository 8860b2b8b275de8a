# Eyrie on Kubernetes, with KubeRay 1.5.1 or newer. This file has never been launched. Build the
# Dockerfile beside it, fill in `image`, and run
#
#     kubectl create secret generic eyrie --from-literal=api-key="$(openssl rand -hex 32)"
#     kubectl apply -f deploy/clusters/rayservice.yaml
#     kubectl wait --for=condition=Ready --timeout=30m rayservice/eyrie
#
# docs/deploy.md has the rest.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: eyrie
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0  # a Service cannot reach a pod's loopback, so the key is required here
      port: 8000
    applications:
      - name: eyrie
        route_prefix: /
        import_path: eyrie:build_app
        args:
          model: HuggingFaceTB/SmolVLM-256M-Instruct
          mm_processor_kwargs: {size: {longest_edge: 512}}
          pipeline_parallel_size: 2
          num_gpus: 2  # else a replica that starts before the workers would settle for the CPU
          placement_timeout: 1200
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    # Ray runs v2 anyway, which takes a pod for one node. Told so, KubeRay replaces a failed pod
    # instead of restarting Ray inside it.
    autoscalerOptions: {version: v2}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: &pod
          labels: {app.kubernetes.io/part-of: eyrie}  # for the NetworkPolicy below
        spec:
          containers:
            - name: ray-head
              image: &image registry.example.com/eyrie:0.1.0
              # environment.sh gives the reasons. The image holds the file that stops the head from
              # probing cloud metadata addresses.
              env: &environment
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: eyrie.deploy.proxy.middlewares
                - {name: RAY_health_check_period_ms, value: "1000"}
                - {name: RAY_health_check_timeout_ms, value: "3000"}
                - {name: RAY_health_check_failure_threshold, value: "5"}
                - {name: RAY_worker_niceness, value: "0"}
                - name: EYRIE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: eyrie, key: api-key}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 12Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: *pod
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            # Eyrie needs compute capability 8.0 or more, and NVIDIA's driver 580 or newer. Among
            # mixed GPUs, name an instance type:
            # nodeSelector: {node.kubernetes.io/instance-type: g6.2xlarge}  # or g2-standard-8
            containers:
              - name: ray-worker
                image: *image
                env: *environment
                ports:
                  - {name: serve, containerPort: 8000}
                # Give it no readinessProbe. KubeRay's own asks for a proxy, which a pod that holds
                # only stages lacks, and nothing else keeps such a pod out of the Service.
                resources:
                  # KubeRay mounts a /dev/shm as large as `memory`, for Ray, NCCL and CUDA IPC.
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
---
# NCCL and Gloo do not authenticate, and like Ray they listen on ephemeral ports. The kubelet's
# probes need no rule, since a pod's own node can always reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: eyrie
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: eyrie}
  policyTypes: [Ingress]
  ingress:
    - from:  # Eyrie's own pods in this namespace, on any port
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: eyrie}
    - ports:  # the API, which asks for its key. The operator checks the head's proxy here too.
        - port: 8000
    - from:  # the operator deploys through Ray's dashboard, which asks for Ray's token
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
