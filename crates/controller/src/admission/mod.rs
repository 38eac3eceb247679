//! The admission webhooks for `crd.antrea.io`: AdmissionReview JSON in and out.
//!
//! They refuse all that the CRDs' CEL rules do, since a cluster that came from Antrea may have CRDs
//! without them. Only what a request adds is refused, so a stored object can always be repaired.
//! Callers are not authenticated, so a refusal names no object but those in the request.

mod defects;
mod egress;
mod lookup;
mod mutation;
mod question;
mod refusal;
mod validation;

use std::sync::Arc;

use kube::Client;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::lookup::Lookup;
use self::refusal::Refusal;
use self::validation::Validator;

type Request = AdmissionRequest<DynamicObject>;

/// A kind whose feature gate is off is refused, since nothing would serve it.
#[derive(Clone, Copy)]
pub struct Gates {
    pub antrea_policy: bool,
    pub egress: bool,
}

#[derive(Clone)]
pub struct Admission {
    validator: Arc<Validator>,
    lookup: Lookup,
}

impl Admission {
    /// `namespace` is the one that Seine is installed in.
    pub fn new(client: Client, gates: Gates, namespace: &str) -> Self {
        Self {
            validator: Arc::new(Validator::new(gates, namespace)),
            lookup: Lookup::new(client),
        }
    }

    pub async fn mutate(&self, body: &[u8]) -> Vec<u8> {
        let reviewed = review(body, mutation::respond).await;
        encode(reviewed.unwrap_or_else(AdmissionResponse::invalid))
    }

    pub async fn validate(&self, body: &[u8]) -> Vec<u8> {
        let validator = self.validator.clone();
        let judge = move |request: &Request| (request.into(), validator.judge(request));
        let (response, verdict): (AdmissionResponse, _) = match review(body, judge).await {
            Ok(reviewed) => reviewed,
            Err(cause) => return encode(AdmissionResponse::invalid(cause)),
        };
        let verdict = match verdict {
            Ok(Some(question)) => self.lookup.settle(&question).await,
            other => other.map(drop),
        };
        encode(match verdict {
            Ok(()) => response,
            Err(refusal) => response.deny(refusal),
        })
    }
}

/// Runs on a thread of its own: a policy of 10,000 rules would hold up the agents' streams.
async fn review<T: Send + 'static>(
    body: &[u8],
    decide: impl FnOnce(&Request) -> T + Send + 'static,
) -> Result<T, String> {
    let body = body.to_vec();
    let task = tokio::task::spawn_blocking(move || Ok(decide(&decode(&body)?)));
    task.await.map_err(|error| error.to_string())?
}

fn decode(body: &[u8]) -> Result<Request, String> {
    let review: AdmissionReview<DynamicObject> =
        serde_json::from_slice(body).map_err(|error| format!("not an AdmissionReview: {error}"))?;
    let request = review.try_into();
    request.map_err(|_| "the AdmissionReview has no request".into())
}

fn encode(response: AdmissionResponse) -> Vec<u8> {
    // This cannot fail, and the API server would take an empty body for a refusal.
    serde_json::to_vec(&response.into_review()).unwrap_or_default()
}

/// `None` if there is no object. One without a spec has the default.
fn spec_of<S>(object: Option<&DynamicObject>) -> Result<Option<S>, Refusal>
where
    S: DeserializeOwned + Default,
{
    let spec = object.map(|object| Option::<S>::deserialize(&object.data["spec"]));
    let spec = spec.transpose();
    let spec = spec.map_err(|error| Refusal::Unreadable(error.to_string()))?;
    Ok(spec.map(Option::unwrap_or_default))
}

/// Whether an update leaves the spec as it is.
fn keeps_spec(request: &Request) -> bool {
    let both = request.object.as_ref().zip(request.old_object.as_ref());
    both.is_some_and(|(new, old)| new.data["spec"] == old.data["spec"])
}

#[cfg(test)]
mod tests;
