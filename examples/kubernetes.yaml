# Hubs behind one service, which fetch each adapter from a bucket at its first request.
# Set the image, BASE and BUCKET, and make the secret: see docs/guides/deploy.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: adapter-hub
spec:
  replicas: 2
  strategy:
    rollingUpdate: # needs no spare GPU
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: adapter-hub
  template:
    metadata:
      labels:
        app.kubernetes.io/name: adapter-hub
    spec:
      terminationGracePeriodSeconds: 100 # the pause before SIGTERM, the drain, and time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: hub
          image: adapter-hub:0.3.0
          args:
            - serve
            - --base=$(BASE)
            - --adapter-source=$(BUCKET)
            - --drain-seconds=60
            - --log-format=json
          env:
            - name: BASE
              value: Qwen/Qwen3-4B
            - name: BUCKET
              value: s3://my-bucket/adapters
          envFrom:
            - secretRef: # the hub's keys, and the bucket's credentials
                name: adapter-hub
          ports:
            - name: http
              containerPort: 8000
          startupProbe: # 30 minutes to download and load the base
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe: # /health fails once the device is lost, and only a restart mends that
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # the port closes at SIGTERM, so let the service stop sending first
              exec:
                command: [sleep, "10"]
          resources:
            requests:
              cpu: "4"
              memory: 24Gi
              ephemeral-storage: 100Gi
            limits:
              memory: 24Gi
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: home
              mountPath: /var/lib/adapter-hub
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: home
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: adapter-hub
spec:
  selector:
    app.kubernetes.io/name: adapter-hub
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: adapter-hub
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: adapter-hub
