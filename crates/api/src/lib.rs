//! What users and peers see: config files and the CNI protocol.
