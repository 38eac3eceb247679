//! A real Kubernetes cluster on one machine, with a tour and benchmarks.
