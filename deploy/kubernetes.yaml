# GPU workers that join a running gradserve, and whose number follows its queue. See docs/how-to/several-machines.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gradserve-worker
spec:
  selector:
    matchLabels: {app: gradserve-worker}
  template:
    metadata:
      labels: {app: gradserve-worker}
    spec:
      # Long jobs hand over within seconds. This is for those that cannot.
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      # Or a Service named gradserve would set GRADSERVE_PORT to an address.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: gradserve-worker # built from docker/worker.Dockerfile, in a registry of yours
          envFrom:
            - secretRef: {name: gradserve-worker}
          env:
            - {name: GRADSERVE_CACHE_DIR, value: /cache}
            # A pod sees the free space of its node's disk, and not its own bounds below.
            - {name: GRADSERVE_CACHE_BYTES, value: "50000000000"}
            - {name: GRADSERVE_SCRATCH_MIB, value: "40000"}
          resources:
            requests: {cpu: "8", memory: 64Gi, ephemeral-storage: 200Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            exec: {command: [python, -m, gradserve.admin.health, worker]}
            periodSeconds: 30
            timeoutSeconds: 25
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: cache, emptyDir: {sizeLimit: 100Gi}}
        - {name: scratch, emptyDir: {sizeLimit: 100Gi}}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: gradserve-worker
spec:
  scaleTargetRef: {name: gradserve-worker}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 15
  cooldownPeriod: 600
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        # Both pools, since with no GPU worker alive a job waits in the CPU's. Each service reports the same queue.
        query: >-
          sum(max by (tenant, pool) (gradserve_jobs_queued)) + sum(max by (tenant, pool) (gradserve_jobs_running))
        threshold: "1" # jobs for each worker: its GPUs
