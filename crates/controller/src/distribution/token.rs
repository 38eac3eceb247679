//! Finds out from the API server whose token an agent shows.

use std::time::Duration;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use kube::{Api, Client};
use seine_api::protocol::{AGENT_ACCOUNT, TOKEN_AUDIENCE};
use seine_policy::Name;
use tokio::sync::Semaphore;

use super::{Authenticator, Refusal};
use crate::request::{Failure, within};

/// The rest wait their turn, so that a crowd of agents does not become one at the API server.
const REVIEWS_AT_ONCE: usize = 32;
/// Anyone who reaches the port can ask. More than this are told to come back.
const MOST_WAITING: usize = 1024;
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
const NODE_NAME: &str = "authentication.kubernetes.io/node-name";
const POD_NAME: &str = "authentication.kubernetes.io/pod-name";
const POD_UID: &str = "authentication.kubernetes.io/pod-uid";

pub struct TokenReviewer {
    client: Client,
    namespace: String,
    turns: Semaphore,
    places: Semaphore,
}

/// What an agent's token is bound to.
#[derive(Debug, PartialEq, Eq)]
enum Binding {
    Node(Name),
    /// From an API server that does not put the Node in tokens.
    Pod {
        name: String,
        uid: String,
    },
}

impl TokenReviewer {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self {
            client,
            namespace: namespace.to_owned(),
            turns: Semaphore::new(REVIEWS_AT_ONCE),
            places: Semaphore::new(MOST_WAITING),
        }
    }
}

impl Authenticator for TokenReviewer {
    async fn node_of(&self, token: &str) -> Result<Name, Refusal> {
        let unanswered = |failure: Failure| Refusal::Unchecked(failure.into());
        let crowded = |_| unanswered(Failure::Crowded(MOST_WAITING));
        let _place = self.places.try_acquire().map_err(crowded)?;
        let _turn = self.turns.acquire().await;
        let review = TokenReview {
            spec: TokenReviewSpec {
                audiences: Some(vec![TOKEN_AUDIENCE.to_owned()]),
                token: Some(token.to_owned()),
            },
            ..TokenReview::default()
        };
        let (reviews, params) = (Api::all(self.client.clone()), PostParams::default());
        let review = within(REQUEST_LIMIT, reviews.create(&params, &review)).await;
        let status = review.map_err(unanswered)?.status.unwrap_or_default();
        match binding(status, &self.namespace)? {
            Binding::Node(node) => Ok(node),
            Binding::Pod { name, uid } => {
                let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
                let pod = within(REQUEST_LIMIT, pods.get_opt(&name)).await;
                node_of(pod.map_err(unanswered)?, &uid)
            }
        }
    }
}

fn binding(review: TokenReviewStatus, namespace: &str) -> Result<Binding, Refusal> {
    // An authenticator that knows nothing of audiences accepts a token that is meant for others.
    let mut audiences = review.audiences.iter().flatten();
    if review.authenticated != Some(true) || !audiences.any(|audience| audience == TOKEN_AUDIENCE) {
        return Err(Refusal::BadToken);
    }
    let user = review.user.unwrap_or_default();
    if user.username != Some(format!("system:serviceaccount:{namespace}:{AGENT_ACCOUNT}")) {
        return Err(Refusal::OtherAccount);
    }
    let mut extra = user.extra.unwrap_or_default();
    let mut claim = |key| extra.remove(key)?.into_iter().next();
    match (claim(POD_NAME), claim(POD_UID), claim(NODE_NAME)) {
        (Some(_), Some(_), Some(node)) => Ok(Binding::Node(node.into())),
        (Some(name), Some(uid), None) => Ok(Binding::Pod { name, uid }),
        _ => Err(Refusal::Unbound),
    }
}

fn node_of(pod: Option<Pod>, uid: &str) -> Result<Name, Refusal> {
    let pod = pod.filter(|pod| pod.metadata.uid.as_deref() == Some(uid));
    let node = pod.and_then(|pod| pod.spec?.node_name);
    node.map(Name::from).ok_or(Refusal::Unbound)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const AGENT: &str = "system:serviceaccount:net:seine-agent";

    fn judge(audience: &str, username: &str, extra: Value) -> Result<Binding, Refusal> {
        let user = json!({"username": username, "extra": extra});
        let review = json!({"authenticated": true, "audiences": [audience], "user": user});
        binding(from_value(review).unwrap(), "net")
    }

    fn on_node1() -> Value {
        json!({POD_NAME: ["agent"], POD_UID: ["1"], NODE_NAME: ["node1"]})
    }

    #[test]
    fn only_the_agents_account_in_our_namespace_is_let_in() {
        let judge = |username| judge(TOKEN_AUDIENCE, username, on_node1());
        assert_eq!(judge(AGENT), Ok(Binding::Node("node1".into())));
        for other in [
            "system:serviceaccount:default:seine-agent",
            "system:serviceaccount:net:default",
            "system:node:node1",
        ] {
            assert_eq!(judge(other), Err(Refusal::OtherAccount));
        }
    }

    #[test]
    fn a_token_that_is_invalid_or_meant_for_another_server_is_bad() {
        let invalid = from_value(json!({"audiences": [TOKEN_AUDIENCE]})).unwrap();
        assert_eq!(binding(invalid, "net"), Err(Refusal::BadToken));
        assert_eq!(judge("api", AGENT, on_node1()), Err(Refusal::BadToken));
    }

    #[test]
    fn a_token_must_be_bound_to_a_pod() {
        for extra in [json!({}), json!({NODE_NAME: ["node1"]})] {
            assert_eq!(judge(TOKEN_AUDIENCE, AGENT, extra), Err(Refusal::Unbound));
        }
    }

    #[test]
    fn a_token_without_a_node_has_that_of_its_very_pod() {
        let extra = json!({POD_NAME: ["agent"], POD_UID: ["1"]});
        let (name, uid) = ("agent".to_owned(), "1".to_owned());
        let found = judge(TOKEN_AUDIENCE, AGENT, extra);
        assert_eq!(found, Ok(Binding::Pod { name, uid }));

        let spec = json!({"nodeName": "node1", "containers": []});
        let pod: Pod = from_value(json!({"metadata": {"uid": "1"}, "spec": spec})).unwrap();
        assert_eq!(node_of(Some(pod.clone()), "1"), Ok("node1".into()));
        assert_eq!(node_of(Some(pod), "2"), Err(Refusal::Unbound));
        assert_eq!(node_of(None, "1"), Err(Refusal::Unbound));
    }

    #[tokio::test]
    async fn a_crowd_is_turned_away_without_a_request() {
        let nowhere = kube::Config::new("http://127.0.0.1:1".parse().unwrap());
        let reviewer = TokenReviewer::new(nowhere.try_into().unwrap(), "net");
        let _crowd = reviewer.places.acquire_many(MOST_WAITING as u32).await;
        let refusal = reviewer.node_of("token").await.unwrap_err();
        assert_eq!(
            refusal,
            Refusal::Unchecked(Failure::Crowded(MOST_WAITING).into())
        );
    }
}
