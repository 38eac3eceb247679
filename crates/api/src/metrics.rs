//! What the agent's and the controller's metrics have in common.

use std::fmt;

use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;

/// For Antrea's names. Prometheus' conventions allow no gauge to end in `_count`, and no counter
/// not to end in `_total`.
#[derive(Clone, Copy, Debug)]
pub struct Untyped(pub u64);

impl EncodeMetric for Untyped {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        encoder.encode_gauge(&i64::try_from(self.0).unwrap_or(i64::MAX))
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Unknown
    }
}
