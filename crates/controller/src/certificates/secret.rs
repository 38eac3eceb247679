//! The Secret that holds the CAs, which all replicas share.

use std::collections::BTreeMap;
use std::time::SystemTime;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::PostParams;

use super::authority::Authority;
use super::schedule::Schedule;
use super::{Error, REQUEST_LIMIT};
use crate::request::within;

pub const NAME: &str = "seine-ca";
/// The keys of the certificate and the private key: of the older CA, and of its successor.
const SLOTS: [(&str, &str); 2] = [("ca.crt", "ca.key"), ("next.crt", "next.key")];

/// Reads the CAs, and first makes the changes that are due. Of replicas that race, one succeeds.
pub async fn load(api: &Api<Secret>, schedule: Schedule) -> Result<Vec<Authority>, Error> {
    let failed = |failure| Error::Request("the CA's Secret", failure);
    let found = within(REQUEST_LIMIT, api.get_opt(NAME)).await;
    let found = found.map_err(failed)?;
    let exists = found.is_some();
    let mut secret = found.unwrap_or_default();
    let data = secret.data.get_or_insert_default();

    let (mut authorities, mut damage) = (Vec::new(), None);
    for (certificate, key) in SLOTS {
        let [certificate, key] = [certificate, key].map(|name| data.get(name));
        if certificate.or(key).is_some() {
            match Authority::parse(bytes(certificate), bytes(key)) {
                Ok(authority) => authorities.push(authority),
                Err(error) => damage = Some(error),
            }
        }
    }
    let now = SystemTime::now();
    let renew = schedule.advance(&mut authorities, now);
    if renew {
        authorities.push(Authority::generate(now, schedule.lifetime)?);
    }
    let wanted = encode(&authorities);
    if *data == wanted {
        return Ok(authorities);
    }

    *data = wanted;
    secret.metadata.name = Some(NAME.to_owned());
    let params = PostParams::default();
    match exists {
        true => within(REQUEST_LIMIT, api.replace(NAME, &params, &secret)).await,
        false => within(REQUEST_LIMIT, api.create(&params, &secret)).await,
    }
    .map_err(failed)?;
    if let Some(error) = damage {
        tracing::warn!(%error, "dropped a damaged CA from the Secret");
    }
    if renew {
        tracing::info!(successor = authorities.len() > 1, "made a CA");
    }
    Ok(authorities)
}

fn bytes(value: Option<&ByteString>) -> &[u8] {
    value.map_or(&[], |value| &value.0)
}

fn encode(authorities: &[Authority]) -> BTreeMap<String, ByteString> {
    let slots = SLOTS.into_iter().zip(authorities);
    slots
        .flat_map(|((certificate, key), ca)| [(certificate, &ca.certificate), (key, &ca.key)])
        .map(|(name, text)| (name.to_owned(), ByteString(text.clone().into_bytes())))
        .collect()
}
