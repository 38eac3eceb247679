//! Nodes that exist only in the API server, each with one Pod.
//!
//! That Pod is both what the policy selects and what the simulated agent's token is bound to.

use std::net::{IpAddr, Ipv4Addr};

use seine_api::protocol::client::Token;
use seine_api::protocol::{AGENT_ACCOUNT, Attachments, TOKEN_AUDIENCE};
use seine_model::policy::PodId;
use serde_json::{Value, json};

use super::NAMESPACE;
use crate::Result;
use crate::api::Session;
use crate::image::TOOLBOX;

/// So many of the Pods are the policy's peers, at every size.
pub const PEERS: usize = 100;

#[derive(Clone)]
pub struct Member {
    /// Of the Node, and of its Pod.
    pub name: String,
    uid: String,
    address: Ipv4Addr,
}

impl Member {
    pub fn attachments(&self) -> Attachments {
        let pod = PodId::of(NAMESPACE, &self.name, &self.uid);
        [(pod, [IpAddr::from(self.address)].into_iter().collect())].into()
    }
}

pub fn grow_to(session: &Session, members: &mut Vec<Member>, count: usize) -> Result<()> {
    let numbers = members.len()..count;
    let name = |number| format!("simulated-{number}");
    let address = |number: usize, host: u32| {
        Ipv4Addr::from_bits(Ipv4Addr::new(10, 128, 0, 0).to_bits() + 256 * number as u32 + host)
    };
    let node = |number| {
        let cidr = format!("{}/24", address(number, 0));
        let node = json!({"metadata": {"name": name(number)}, "spec": {"podCIDR": cidr}});
        ("/api/v1/nodes".into(), node)
    };
    session.create_all(numbers.clone().map(node), |_| Some(()))?;
    let pod = |number| {
        let labels = json!({"app": "simulated", "peer": (number < PEERS).to_string()});
        let pod = json!({
            "metadata": {"name": name(number), "labels": labels},
            "spec": {
                "nodeName": name(number),
                "serviceAccountName": AGENT_ACCOUNT,
                "containers": [{"name": "toolbox", "image": TOOLBOX}],
            },
        });
        (format!("/api/v1/namespaces/{NAMESPACE}/pods"), pod)
    };
    let uid = |pod: &Value| pod["metadata"]["uid"].as_str().map(String::from);
    let uids = session.create_all(numbers.clone().map(pod), uid)?;
    members.extend(numbers.zip(uids).map(|(number, uid)| Member {
        name: name(number),
        uid,
        address: address(number, 2),
    }));
    Ok(())
}

/// New ones, whose reviews the API server cannot have cached.
pub fn tokens(session: &Session, members: &[Member]) -> Result<Vec<Token>> {
    let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{AGENT_ACCOUNT}/token");
    let request = |Member { name, uid, .. }: &Member| {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid});
        let request = json!({"spec": {"audiences": [TOKEN_AUDIENCE], "boundObjectRef": pod}});
        (path.clone(), request)
    };
    session.create_all(members.iter().map(request), |answer| {
        Token::new(answer["status"]["token"].as_str()?).ok()
    })
}
