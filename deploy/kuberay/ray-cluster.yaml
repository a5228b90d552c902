# A cluster to submit jobs to.
# It needs the Secret psfluid and the ReadWriteMany claim psfluid-data: see docs/operations.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: psfluid
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # it runs the drivers alone
      resources: '"{\"TPU\": 0}"' # or Ray would ask Google about any device like one
    template:
      spec:
        securityContext: &user {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, runAsNonRoot: true}
        volumes: &volumes
          - {name: data, persistentVolumeClaim: {claimName: psfluid-data}}
        containers:
          - name: head
            image: psfluid:0.1.0
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts: &mounts
              - {name: data, mountPath: /data}
              - {name: data, mountPath: /scratch, subPath: .scratch}
            env: &env
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: psfluid, key: token}}}
              - {name: TMPDIR, value: /scratch} # a job's temporary files must reach every node,
              - {name: RAY_TMPDIR, value: /tmp} # but Ray's are each node's own
  workerGroupSpecs:
    - groupName: servers
      replicas: 2
      rayStartParams:
        resources: '"{\"psfluid_server\": 2, \"TPU\": 0}"'
      template:
        spec:
          securityContext: *user
          volumes: *volumes
          topologySpreadConstraints:
            - maxSkew: 1
              topologyKey: kubernetes.io/hostname
              whenUnsatisfiable: ScheduleAnyway
              labelSelector: {matchLabels: {ray.io/group: servers}}
          containers:
            - name: server
              image: psfluid:0.1.0
              resources:
                limits: {cpu: "2", memory: 16Gi}
              volumeMounts: *mounts
              env: *env
    - groupName: trainers
      replicas: 2
      rayStartParams:
        resources: '"{\"psfluid_trainer\": 2, \"TPU\": 0}"'
      template:
        spec:
          securityContext: *user
          volumes: *volumes
          containers:
            - name: trainer
              image: psfluid:0.1.0
              resources:
                limits: {cpu: "2", memory: 4Gi}
              volumeMounts: *mounts
              env: *env
    - groupName: gpu-trainers # raise replicas to the number of --device gpu trainers
      replicas: 0
      rayStartParams:
        resources: '"{\"psfluid_trainer\": 1, \"TPU\": 0}"'
      template:
        spec:
          securityContext: *user
          volumes: *volumes
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: trainer
              image: psfluid:0.1.0-gpu
              resources:
                limits: {cpu: "2", memory: 8Gi, nvidia.com/gpu: "1"}
              volumeMounts: *mounts
              env: *env
