# Kimi K3 on two nodes of 8 x MI300X, each a pipeline stage. docs/containers.md says what the cluster needs.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: { name: kimi-k3 }
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    # A node cannot rejoin a running engine.
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      spec:
        # A Service named vllm would set VLLM_PORT, which vLLM reads as its own.
        enableServiceLinks: false
        terminationGracePeriodSeconds: 120
        volumes: &volumes
          - { name: models, persistentVolumeClaim: { claimName: kimi-k3-models } }
          - { name: profile, persistentVolumeClaim: { claimName: kimi-k3-profile } }
          - { name: shared-memory, emptyDir: { medium: Memory, sizeLimit: 32Gi } }
          # On the node's disk, since two nodes must not compile into one folder.
          - { name: kernels, hostPath: { path: /var/cache/vllm-kimi, type: DirectoryOrCreate } }
        containers:
          # It has no HTTP server to probe. The leader's probes restart both.
          - name: vllm
            image: &image vllm-kimi:rocm
            args:
              - moonshotai/Kimi-K3
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=2
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --max-model-len=262144
              - --mm-encoder-tp-mode=data
              - --trust-remote-code
              - --node-rank=1
              - --headless
            env: &env
              - { name: VLLM_API_KEY, valueFrom: { secretKeyRef: { name: kimi-k3, key: VLLM_API_KEY } } }
              - { name: HF_TOKEN, valueFrom: { secretKeyRef: { name: kimi-k3, key: HF_TOKEN, optional: true } } }
              - { name: VLLM_HOST_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
              - { name: VLLM_NO_USAGE_STATS, value: "1" }
              # Every rank has to choose the same kernels, so both nodes read one profile.
              - { name: VLLM_KIMI_DATA_DIR, value: /profile }
              - { name: TRITON_CACHE_DIR, value: /root/.cache/triton }
            envFrom: &settings
              - configMapRef: { name: kimi-k3-settings, optional: true }
            resources: &resources
              limits: { amd.com/gpu: 8 }
            securityContext: &security
              capabilities: { add: [IPC_LOCK] }
              # ROCm maps memory with system calls that the default profile refuses.
              seccompProfile: { type: Unconfined }
            volumeMounts: &mounts
              - { name: models, mountPath: /root/.cache/huggingface }
              - { name: profile, mountPath: /profile }
              - { name: shared-memory, mountPath: /dev/shm }
              - { name: kernels, subPath: vllm, mountPath: /root/.cache/vllm }
              - { name: kernels, subPath: triton, mountPath: /root/.cache/triton }
              - { name: kernels, subPath: aiter, mountPath: /root/.aiter }
    leaderTemplate:
      metadata:
        labels: { app: kimi-k3-api }
      spec:
        enableServiceLinks: false
        terminationGracePeriodSeconds: 120
        volumes: *volumes
        containers:
          - name: vllm
            image: *image
            args:
              - moonshotai/Kimi-K3
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=2
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --max-model-len=262144
              - --mm-encoder-tp-mode=data
              - --trust-remote-code
              - --node-rank=0
              - --tool-call-parser=kimi_k3
              - --reasoning-parser=kimi_k3
              - --enable-auto-tool-choice
            env: *env
            envFrom: *settings
            resources: *resources
            securityContext: *security
            volumeMounts: *mounts
            ports: [{ name: http, containerPort: 8000 }]
            # Twelve hours: the first start downloads 1.6 TB.
            startupProbe: { httpGet: &health { path: /health, port: http }, periodSeconds: 30, failureThreshold: 1440 }
            readinessProbe: { httpGet: *health, periodSeconds: 10, timeoutSeconds: 10 }
            livenessProbe: { httpGet: *health, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 4 }
---
apiVersion: v1
kind: Service
metadata: { name: kimi-k3-api }
spec:
  selector: { app: kimi-k3-api }
  ports: [{ name: http, port: 8000, targetPort: http }]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: kimi-k3-models }
spec:
  accessModes: [ReadWriteMany]
  resources: { requests: { storage: 2Ti } }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: kimi-k3-profile }
spec:
  accessModes: [ReadWriteMany]
  resources: { requests: { storage: 1Gi } }
