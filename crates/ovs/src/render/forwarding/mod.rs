//! The Node's, the peers', the Egress and the Pods' rows.

use seine_model::RowKey;

use crate::render::{Rendered, Renderer, Site};

pub struct Forwarding(pub seine_model::Kind);

impl Renderer for Forwarding {
    fn render(&mut self, _site: Site<'_>, _rows: &[RowKey]) -> Rendered {
        Rendered::default()
    }

    fn render_all(&mut self, _site: Site<'_>) -> Rendered {
        Rendered::default()
    }
}
