//! Follows the ServiceCIDR objects, which an API server before 1.33 lacks.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::api::ListParams;
use kube::{Api, Client};
use seine_kubernetes::Retry;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::listing::Listing;

const REQUEST_LIMIT: Duration = Duration::from_secs(10);
/// An upgrade of the cluster may bring them.
const RECHECK: Duration = Duration::from_mins(10);

pub async fn follow(client: Client, ranges: &watch::Sender<Listing<Vec<IpNet>>>) -> Infallible {
    let (api, one) = (
        Api::<ServiceCIDR>::all(client.clone()),
        ListParams::default().limit(1),
    );
    let mut retry = Retry::default();
    loop {
        match timeout(REQUEST_LIMIT, api.list_metadata(&one)).await {
            Ok(Ok(_)) => break,
            Ok(Err(kube::Error::Api(status))) if matches!(status.code, 403 | 404) => {
                if ranges.send_if_modified(|ranges| ranges.apply([])) {
                    tracing::info!(
                        reason = status.message,
                        "going on without ServiceCIDR objects"
                    );
                }
                sleep(RECHECK).await;
            }
            // The other watches say what is wrong with the API server.
            _ => sleep(retry.pause()).await,
        }
    }
    let mut objects = pin!(seine_kubernetes::watch(client, Default::default(), project));
    while let Some(changes) = objects.next().await {
        ranges.send_if_modified(|ranges| ranges.apply(changes));
    }
    std::future::pending().await
}

fn project(object: ServiceCIDR) -> Option<Vec<IpNet>> {
    let cidrs = object.spec?.cidrs?;
    Some(cidrs.iter().filter_map(|it| it.parse().ok()).collect())
}
