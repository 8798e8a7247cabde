# A Ray cluster for run.toml: a head for the controller, hosts for VMs, and GPUs.
#
# NOT YET RUN. No Kubernetes has seen it. docs/cluster-operations.md has the steps.
#
# Whoever can talk to Ray can run code on every node. The token and the network policy keep others
# out, but traffic is not encrypted and the trainer's own ports take no token: use a network that
# you trust, and never give the head a public address.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: envfarm
spec:
  # That of the image.
  rayVersion: "2.61.0"
  # From KubeRay 1.6. It makes a random token and gives it to every pod.
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams:
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: head
            # Built from the Dockerfile beside this file. Put your registry before the name.
            image: envfarm:0.1.0
            # The controller builds the images, which needs mounts. No VM runs here.
            securityContext:
              privileged: true
            env:
              - { name: ENVFARM_HOME, value: /data/cache }
              - { name: HF_HOME, value: /data/models }
            envFrom:
              # ENVFARM_METRICS_KEY, and the store's AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
              - secretRef: { name: envfarm-keys }
            ports:
              - { name: gcs, containerPort: 6379 }
              - { name: envfarm, containerPort: 9464 }
            resources:
              limits: { cpu: "8", memory: 32Gi }
            volumeMounts:
              - { name: data, mountPath: /data }
        volumes:
          # The run directory outlives the pod, so that --resume has something to go on from.
          - name: data
            persistentVolumeClaim: { claimName: envfarm-data }
  workerGroupSpecs:
    - groupName: hosts
      replicas: 4
      minReplicas: 0
      maxReplicas: 500
      rayStartParams:
        resources: '"{\"vms\": 1}"'
      template:
        spec:
          containers:
            - name: host
              image: envfarm:0.1.0
              env:
                - { name: ENVFARM_HOME, value: /cache }
              resources:
                limits:
                  cpu: "32"
                  memory: 128Gi
                  # A device plugin, such as KubeVirt's, puts /dev/kvm in the pod. It needs no
                  # privileges, which matters where untrusted guests run. A hostPath mount is not
                  # enough. The machine must be bare metal, or allow nested virtualisation.
                  devices.kubevirt.io/kvm: "1"
              volumeMounts:
                - { name: cache, mountPath: /cache }
          volumes:
            - name: cache
              emptyDir: { sizeLimit: 200Gi }
    - groupName: gpus
      replicas: 2
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: gpu
              image: envfarm:0.1.0
              env:
                - { name: ENVFARM_HOME, value: /cache }
              resources:
                limits: { cpu: "32", memory: 256Gi, nvidia.com/gpu: "4" }
              volumeMounts:
                - { name: cache, mountPath: /cache }
          volumes:
            # For the model, and on the first rank's node, one checkpoint.
            - name: cache
              emptyDir: { sizeLimit: 200Gi }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: envfarm-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 1Ti }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: envfarm
spec:
  podSelector:
    matchLabels: { ray.io/cluster: envfarm }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { ray.io/cluster: envfarm }
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports:
        - port: 9464
