# Part of the API ray.io/v1 of KubeRay (https://github.com/ray-project/kuberay, Apache-2.0), as a JSON Schema written
# from the field names and types in its docs/reference/api.md at commit 0057210. A field that is left out is refused.
# The test checks each pod template against Kubernetes' own schema.
oneOf:
  - $ref: "#/$defs/resource"
    properties: {kind: {const: RayCluster}, spec: {$ref: "#/$defs/RayClusterSpec"}}
  - $ref: "#/$defs/resource"
    properties: {kind: {const: RayJob}, spec: {$ref: "#/$defs/RayJobSpec"}}
$defs:
  resource:
    additionalProperties: false
    required: [apiVersion, kind, metadata, spec]
    properties: {apiVersion: {const: ray.io/v1}, kind: {}, metadata: {required: [name]}, spec: {type: object}}
  strings: {type: object, additionalProperties: {type: string}}
  RayJobSpec:
    additionalProperties: false
    properties:
      activeDeadlineSeconds: {type: integer}
      backoffLimit: {type: integer}
      clusterSelector: {$ref: "#/$defs/strings"}
      entrypoint: {type: string}
      rayClusterSpec: {$ref: "#/$defs/RayClusterSpec"}
      runtimeEnvYAML: {type: string}
      shutdownAfterJobFinishes: {type: boolean}
      submitterPodTemplate: {type: object}
      ttlSecondsAfterFinished: {type: integer}
  RayClusterSpec:
    additionalProperties: false
    required: [headGroupSpec]
    properties:
      enableInTreeAutoscaling: {type: boolean}
      headGroupSpec: {$ref: "#/$defs/HeadGroupSpec"}
      rayVersion: {type: string}
      workerGroupSpecs: {type: array, items: {$ref: "#/$defs/WorkerGroupSpec"}}
  HeadGroupSpec:
    additionalProperties: false
    required: [template]
    properties:
      enableIngress: {type: boolean}
      rayStartParams: {$ref: "#/$defs/strings"}
      serviceType: {type: string}
      template: {type: object}
  WorkerGroupSpec:
    additionalProperties: false
    required: [groupName, template]
    properties:
      groupName: {type: string}
      maxReplicas: {type: integer}
      minReplicas: {type: integer}
      numOfHosts: {type: integer}
      rayStartParams: {$ref: "#/$defs/strings"}
      replicas: {type: integer}
      template: {type: object}
