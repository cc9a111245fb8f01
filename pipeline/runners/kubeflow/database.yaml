# The ML Metadata store. It is MariaDB because ml-metadata supports its default authentication method.
apiVersion: v1
kind: Service
metadata:
  name: visiongate-db
spec:
  clusterIP: None
  selector: {app: visiongate-db}
  ports:
    - {name: mysql, port: $port}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: visiongate-db
spec:
  serviceName: visiongate-db
  selector:
    matchLabels: {app: visiongate-db}
  template:
    metadata:
      labels: {app: visiongate-db, sidecar.istio.io/inject: "false"}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mariadb
          image: docker.io/library/mariadb:11.4
          args: [--port=$port]
          env:
            - {name: MARIADB_RANDOM_ROOT_PASSWORD, value: "1"}
            - {name: MARIADB_DATABASE, value: $database}
            - {name: MARIADB_USER, value: $user}
            - name: MARIADB_PASSWORD
              valueFrom:
                secretKeyRef: {name: visiongate-db, key: password}
          ports:
            - containerPort: $port
          readinessProbe:
            exec:
              command: [healthcheck.sh, --connect, --innodb_initialized]
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/mysql}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: visiongate-db
spec:
  podSelector:
    matchLabels: {app: visiongate-db}
  ingress:
    - from:
        - podSelector: {}
      ports:
        - port: $port
