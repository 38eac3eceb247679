apiVersion: v2
name: seine
description: A Kubernetes network plugin that takes Antrea's place
type: application
version: 0.1.0
appVersion: "0.1.0"
# The CRDs' validation rules need it.
kubeVersion: ">=1.30.0-0"
keywords: [cni, networking, ebpf, openvswitch]
annotations:
  artifacthub.io/license: Apache-2.0
