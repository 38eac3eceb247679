//! Network policy. `Grid` describes the Pods that the matrices are about.

mod blocks;
mod capacity;
mod dialler;
mod examples;
mod exemptions;
mod groups;
mod hosts;
mod inspection;
mod isolation;
mod logging;
mod new_pods;
mod order;
mod outage;
mod peers;
mod ports;
mod reject;
mod reuse;
mod selectors;
mod setups;
mod traffic;
mod yaml;

use seine_e2e::Suite;

pub fn register(suite: &mut Suite) {
    blocks::register(suite);
    capacity::register(suite);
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
    reject::register(suite);
    reuse::register(suite);
    selectors::register(suite);
    setups::register(suite);
    traffic::register(suite);
}
