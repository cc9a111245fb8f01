# A Dask cluster for the per-image steps. Set the image, and apply this with the other manifests. The workers mount the
# volume, which must then be ReadWriteMany. Dask executes arbitrary code, so ingress is restricted to this namespace.
apiVersion: v1
kind: Service
metadata:
  name: visiongate-dask
spec:
  selector: {app: visiongate-dask, role: scheduler}
  ports:
    - {name: tcp-dask, port: 8786}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: visiongate-dask-scheduler
spec:
  replicas: 1
  selector:
    matchLabels: {app: visiongate-dask, role: scheduler}
  template:
    metadata:
      labels: {app: visiongate-dask, role: scheduler, sidecar.istio.io/inject: "false"}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: registry.example.com/visiongate:0.1.0
          command: [dask, scheduler, --no-dashboard]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: visiongate-dask-worker
spec:
  replicas: 4
  selector:
    matchLabels: {app: visiongate-dask, role: worker}
  template:
    metadata:
      labels: {app: visiongate-dask, role: worker, sidecar.istio.io/inject: "false"}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: registry.example.com/visiongate:0.1.0
          command: [dask, worker, "tcp://visiongate-dask:8786", --nthreads=1, --memory-limit=0, --no-dashboard]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          env:
            - {name: HF_HOME, value: /mnt/visiongate/workspace/downloads/huggingface}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: volume, mountPath: /mnt/visiongate}
      volumes:
        - name: volume
          persistentVolumeClaim: {claimName: visiongate}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: visiongate-dask
spec:
  podSelector:
    matchLabels: {app: visiongate-dask}
  ingress:
    - from:
        - podSelector: {}
