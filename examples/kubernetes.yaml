# A vLLM server on one node and a trainer on another, launched by Kubeflow's training operator:
#   kubectl apply -f examples/kubernetes.yaml
# Give it an image that has etude, and a ReadWriteMany claim named `etude`. Both pods mount that at
# one path, as the run folder carries the weights from the trainer to the server.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: etude}
spec:
  nprocPerNode: "8"
  runPolicy: {backoffLimit: 10} # a trainer that is started again resumes from its last checkpoint
  pytorchReplicaSpecs:
    Master: # for more nodes, add a Worker with the same template
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata: {labels: {app: etude-trainer}}
        spec:
          initContainers:
            - name: wait-for-sampler
              image: curlimages/curl
              command: [sh, -c, "until curl -sf http://etude-sampler:8000/health; do sleep 10; done"]
          containers:
            - name: pytorch
              image: YOUR_IMAGE
              workingDir: /shared
              # The operator tells torchrun of the nodes, through its PET_ variables.
              command: [torchrun, -m, etude, train]
              args: [qwen3-30b-a3b-grpo, "vllm.url=http://etude-sampler:8000"]
              resources: {limits: {nvidia.com/gpu: 8}}
              volumeMounts: [{name: shared, mountPath: /shared}, {name: shm, mountPath: /dev/shm}]
          volumes:
            - {name: shared, persistentVolumeClaim: {claimName: etude}}
            - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: etude-sampler}
spec:
  selector: {matchLabels: {app: etude-sampler}}
  template:
    metadata: {labels: {app: etude-sampler}}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          command: [vllm, serve, Qwen/Qwen3-30B-A3B]
          args:
            - --tensor-parallel-size=4
            - --data-parallel-size=2
            - --logprobs-mode=processed_logprobs
            - --generation-config=vllm
            - --enable-scale-out
            - --scheduling-policy=priority
            - --dtype=bfloat16
          env:
            - {name: VLLM_SERVER_DEV_MODE, value: "1"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          resources: {limits: {nvidia.com/gpu: 8}}
          volumeMounts: [{name: shared, mountPath: /shared}, {name: shm, mountPath: /dev/shm}]
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: etude}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata: {name: etude-sampler}
spec:
  selector: {app: etude-sampler}
  ports: [{port: 8000}]
---
# Whoever reaches the server can replace its weights and call its workers, so only the trainer may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: etude-sampler}
spec:
  podSelector: {matchLabels: {app: etude-sampler}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: etude-trainer}}}]
