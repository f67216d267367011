# A pair, for Kubernetes 1.28 or later. MESH_PEERS must list one address for each replica.
# First make the Secret:
#   mesh keygen keys
#   kubectl create secret generic mesh-keys --from-file=keys
apiVersion: v1
kind: Service
metadata:
  name: mesh
spec:
  clusterIP: None
  # Peers must find each other before they are ready.
  publishNotReadyAddresses: true
  selector:
    app: mesh
  ports:
    - name: mesh
      port: 7700
    - name: metrics
      port: 9700
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mesh
spec:
  serviceName: mesh
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: mesh
  template:
    metadata:
      labels:
        app: mesh
    spec:
      # Kubernetes would otherwise set MESH_PORT and the like for a Service of this name.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        # A chown of every file at each start would make the state folder look restored from a backup.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: peer
          image: lockstep-mesh
          imagePullPolicy: IfNotPresent
          args: ["peer", "--on-loss", "cover", "--log-format", "json", "--metrics", "0.0.0.0:9700"]
          env:
            - name: MESH_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: MESH_PEERS
              value: tcp://mesh-0.mesh:7700,tcp://mesh-1.mesh:7700
            - name: MESH_BIND
              value: tcp://0.0.0.0:7700
            - name: MESH_TO
              value: tcp://127.0.0.1:7700
            - name: MESH_KEYS
              value: /keys
          ports:
            - name: mesh
              containerPort: 7700
            - name: metrics
              containerPort: 9700
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
          readinessProbe:
            exec:
              command: ["mesh", "status"]
            timeoutSeconds: 10
          # A peer that waits for another is healthy, so this asks only whether the process answers.
          livenessProbe:
            httpGet:
              path: /metrics
              port: metrics
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - name: data
              mountPath: /data
            - name: keys
              mountPath: /keys
              readOnly: true
      volumes:
        - name: keys
          secret:
            secretName: mesh-keys
            defaultMode: 288 # 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: ["ReadWriteOnce"]
        resources:
          requests:
            storage: 10Gi
