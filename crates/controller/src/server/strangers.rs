//! Bounds the connections on which no agent has shown its token.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use seine_api::shares::{Claim, Shares};

/// Exempts its connection.
#[derive(Clone)]
pub struct Trust(Arc<Mutex<Option<Claim>>>);

impl Trust {
    pub fn grant(&self) {
        if let Ok(mut place) = self.0.lock() {
            *place = None;
        }
    }
}

/// The connection holds one of `places` until it is trusted.
pub fn spawn<F>(places: &Shares, from: IpAddr, connection: impl FnOnce(Trust) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    tokio::spawn(places.run(from, |place| {
        place.grow(1);
        connection(Trust(Arc::new(Mutex::new(Some(place)))))
    }));
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn the_oldest_stranger_gives_way_and_an_agent_never_does() {
        let places = Shares::new(2);
        let [agent, mut oldest, newer, newest] = [true, false, false, false].map(|agent| {
            let (client, server) = oneshot::channel::<()>();
            spawn(&places, [198, 18, 0, 11].into(), |trust| {
                if agent {
                    trust.grant();
                }
                async move { drop((server.await, trust)) }
            });
            client
        });
        oldest.closed().await;
        assert!(![agent, newer, newest].iter().any(|end| end.is_closed()));
    }
}
