//! Network policy. `Grid` describes the Pods that the matrices are about.

mod admission;
pub mod authentication;
mod blocks;
mod capacity;
mod certificates;
pub mod dialler;
mod examples;
mod exemptions;
mod groups;
mod hosts;
mod inspection;
mod isolation;
pub mod logging;
mod new_pods;
mod order;
mod outage;
mod peers;
mod ports;
mod probes;
pub mod progress;
mod reject;
mod reuse;
mod selectors;
mod setups;
mod status;
mod traffic;
mod unsupported;
pub mod webhook;
pub mod yaml;

use seine_e2e::Suite;

pub fn register(suite: &mut Suite) {
    admission::register(suite);
    authentication::register(suite);
    blocks::register(suite);
    capacity::register(suite);
    certificates::register(suite);
    examples::register(suite);
    exemptions::register(suite);
    groups::register(suite);
    inspection::register(suite);
    isolation::register(suite);
    logging::register(suite);
    new_pods::register(suite);
    order::register(suite);
    outage::register(suite);
    peers::register(suite);
    ports::register(suite);
    probes::register(suite);
    reject::register(suite);
    reuse::register(suite);
    selectors::register(suite);
    setups::register(suite);
    status::register(suite);
    traffic::register(suite);
    unsupported::register(suite);
}
