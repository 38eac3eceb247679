//! One Service for each way through the host, for tests that change the ground under them.

use anyhow::Result;
use seine_e2e::{AWAY, Cluster, Expected, Exposed, HOME, Server, Stack, Survey};
use serde_json::json;

pub struct Steered<'a> {
    cluster: &'a Cluster,
    home: Stack,
    services: Vec<(Exposed<'a>, Server)>,
}

impl<'a> Steered<'a> {
    /// Returns once they work.
    pub fn create(cluster: &'a Cluster) -> Result<Self> {
        let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
        let mut services = Vec::new();
        for (policy, endpoint) in [
            ("Cluster", &cluster.far),
            ("Cluster", &away),
            ("Cluster", &home),
            ("Local", &cluster.near),
            ("Local", &home),
        ] {
            let server = Server::start(endpoint)?;
            let spec = json!({"externalTrafficPolicy": policy});
            let service = Exposed::load_balancer(cluster, spec)?;
            service.set_servers(&[&server])?;
            services.push((service, server));
        }
        let steered = Self {
            cluster,
            home,
            services,
        };
        steered.survey().comes_true()?;
        Ok(steered)
    }

    /// From `outside` and from the Node.
    pub fn survey(&self) -> Survey<'_> {
        let servers = Vec::from_iter(self.services.iter().map(|(_, server)| server));
        let mut survey = Survey::of(&servers);
        for (service, server) in &self.services {
            for (client, to) in [
                (&self.cluster.outside, &service.at(&self.home)),
                (&self.cluster.outside, &service.balancer),
                (&self.home, &service.addresses),
            ] {
                survey.row(&service.name, client, to, Expected::answer(server));
            }
        }
        survey
    }
}
