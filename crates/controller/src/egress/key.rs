//! Gives the agents a key to gossip with whenever the Secret has none. Every replica tries, so that
//! gossip waits for no Lease, and of those that race one succeeds.

use std::convert::Infallible;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::{Api, Client};
use ring::rand::{SecureRandom, SystemRandom};
use seine_api::egress::{KEY_FIELD, KEY_SECRET};
use seine_kubernetes::Retry;
use seine_model::WriteError;
use tokio::time::sleep;

use crate::request::{Failure, within};
use crate::single;

const REQUEST_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Request(#[from] Failure),
    #[error("the kernel gives no random bytes")]
    Random,
}

pub async fn keep(client: Client, namespace: String) -> Infallible {
    let api = Api::<Secret>::namespaced(client.clone(), &namespace);
    let mut changes = single::watch::<Secret>(Api::namespaced(client, &namespace), KEY_SECRET);
    let mut retry = Retry::default();
    loop {
        changes.next().await;
        while let Err(error) = ensure(&api).await {
            let raced = matches!(error, Error::Request(Failure::Conflict));
            let error = WriteError::from(error);
            if !raced && retry.is_news(&error) {
                tracing::warn!(%error, "cannot put a key in the Secret {KEY_SECRET}; will retry");
            }
            sleep(retry.pause()).await;
        }
        retry.succeeded();
    }
}

async fn ensure(api: &Api<Secret>) -> Result<(), Error> {
    let found = within(REQUEST_LIMIT, api.get_opt(KEY_SECRET)).await?;
    let exists = found.is_some();
    let Some(secret) = with_key(found.unwrap_or_default())? else {
        return Ok(());
    };
    let params = PostParams::default();
    match exists {
        true => within(REQUEST_LIMIT, api.replace(KEY_SECRET, &params, &secret)).await?,
        false => within(REQUEST_LIMIT, api.create(&params, &secret)).await?,
    };
    tracing::info!("made a key for the agents' gossip");
    Ok(())
}

/// `None` if the field holds anything. Even a mistake there is the operator's to mend: the agents go
/// on with their last keys, and the text may be the only copy of those.
fn with_key(mut secret: Secret) -> Result<Option<Secret>, Error> {
    let data = secret.data.get_or_insert_default();
    let keys = data.entry(KEY_FIELD.to_owned()).or_default();
    if !keys.0.trim_ascii().is_empty() {
        return Ok(None);
    }
    let mut key = [0; 32];
    let filled = SystemRandom::new().fill(&mut key);
    filled.map_err(|_| Error::Random)?;
    *keys = ByteString(STANDARD.encode(key).into_bytes());
    secret.metadata.name = Some(KEY_SECRET.to_owned());
    Ok(Some(secret))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(field: &str, text: &str) -> Secret {
        Secret {
            data: Some([(field.to_owned(), ByteString(text.into()))].into()),
            ..Secret::default()
        }
    }

    #[test]
    fn a_secret_without_keys_gets_a_fresh_one_and_keeps_its_other_fields() {
        let secrets = [
            Secret::default(),
            holding(KEY_FIELD, " \n"),
            holding("note", "mine"),
        ];
        let data = secrets.map(|it| with_key(it).unwrap().unwrap().data.unwrap());
        let keys = data.each_ref();
        let keys = keys.map(|it| STANDARD.decode(&it[KEY_FIELD].0).unwrap());
        assert!(keys.iter().all(|key| key.len() == 32));
        assert!(keys[0] != keys[1] && keys[1] != keys[2]);
        assert_eq!(data[2]["note"].0, b"mine");
    }

    #[test]
    fn what_the_operator_wrote_is_never_replaced() {
        assert_eq!(with_key(holding(KEY_FIELD, "no key")).unwrap(), None);
    }
}
